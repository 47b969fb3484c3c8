"""The cluster and planning commands, on a system that is not Linux and has no extras installed."""

import subprocess
import sys

import pytest
from click.testing import CliRunner

from gpuyard.cli.main import COMMANDS, LINUX_ONLY, main

UNIX_MODULES = ("fcntl", "grp", "pty", "pwd", "resource", "syslog", "termios", "tty")
EXTRAS = ("azure", "boto3", "botocore", "cryptography", "pyroute2", "rattler")


def without(modules, code, *arguments):
    """Runs Python code in a child process in which these modules cannot be imported."""
    # asyncio and subprocess choose their own imports by the real platform.
    prelude = f"import asyncio, subprocess, sys; sys.modules.update(dict.fromkeys({modules}))\n"
    command = [sys.executable, "-c", prelude + code, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.integration
def test_the_portable_commands_import_no_unix_module_and_no_extra():
    modules = [f"gpuyard.cli.commands.{name}" for name in COMMANDS if name not in LINUX_ONLY]
    done = without(UNIX_MODULES + EXTRAS, "for name in sys.argv[1:]: __import__(name)", *modules)
    assert done.returncode == 0, done.stderr


@pytest.mark.integration
def test_a_command_that_needs_an_extra_names_it():
    code = "from gpuyard.cli.main import main; main()"
    done = without(EXTRAS, code, "eks", "bootstrap", "a", "--dry-run")
    assert (done.returncode, "gpuyard[eks]" in done.stderr) == (1, True), done.stderr


@pytest.mark.integration
@pytest.mark.parametrize("cloud", ["eks", "aks"])
def test_a_cloud_whose_extra_is_missing_names_it(cloud):
    code = "from gpuyard.clouds.registry import load_provider; load_provider(sys.argv[1])"
    assert f"gpuyard[{cloud}]" in without(EXTRAS, code, cloud).stderr


@pytest.mark.parametrize(
    "command", [*LINUX_ONLY, "inspect", "doctor --host", "mig export", "mig plan"]
)
def test_a_command_that_needs_linux_says_so(command, monkeypatch):
    runner = CliRunner()
    runner.invoke(main, [command.split()[0], "--help"])  # Imports the command on the real platform.
    monkeypatch.setattr(sys, "platform", "darwin")
    result = runner.invoke(main, command.split())
    assert (result.exit_code, "needs Linux" in result.stderr) == (2, True)


def test_a_name_that_the_consoles_code_page_lacks_is_escaped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "任务.csv").write_text("submit,duration,gpu\n0,60,1\n")
    result = CliRunner(charset="cp1252").invoke(main, ["simulate", "任务.csv"])
    assert "\\u4efb\\u52a1.csv" in result.stdout
