"""How `gpuyard` finds its subcommands."""

from tests.commands import gpuyard


def test_a_mistyped_command_gets_a_suggestion():
    result = gpuyard("docter")
    assert (result.exit_code, "'doctor'" in result.stderr) == (2, True)
