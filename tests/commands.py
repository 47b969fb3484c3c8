"""Runs `gpuyard` in this process, which saves starting Python for each of many calls."""

import json

from click.testing import CliRunner

from gpuyard.cli.main import main


def gpuyard(*arguments, sandbox=None, env=None):
    kubeconfig = {"KUBECONFIG": sandbox.environment()["KUBECONFIG"]} if sandbox else {}
    words = [str(each) for each in arguments]
    env = kubeconfig | (env or {})
    return CliRunner().invoke(main, words, env=env, catch_exceptions=False, prog_name="gpuyard")


def as_json(*arguments, **options):
    """The exit status, and what the command printed."""
    result = gpuyard(*arguments, "-o", "json", **options)
    assert result.stdout, result.stderr
    return result.exit_code, json.loads(result.stdout)


def findings(report):
    """Those of `doctor`, by their reason."""
    return {each["reason"]: each for check in report["checks"] for each in check["findings"]}
