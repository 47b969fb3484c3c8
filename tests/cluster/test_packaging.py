"""Installs gpuyard as a user would. Needs a package index."""

import os
import subprocess
import venv

import pytest

from tests import wheel
from tests.cluster.helpers import BINARIES

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_demo_from_outside_the_checkout(source, tmp_path):
    """The git URL gives the last commit, and the wheel the files as they are."""
    venv.create(tmp_path / "venv", with_pip=True)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(program, *arguments, status=0):
        command = [tmp_path / "venv/bin" / program, *arguments]
        ran = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert ran.returncode == status, ran.stdout + ran.stderr
        return ran.stdout + ran.stderr

    install = "pip", "install", "--constraint", wheel.REPOSITORY / "constraints.txt"
    run(*install, wheel.build(tmp_path) if source == "wheel" else f"git+file://{wheel.REPOSITORY}")
    assert not any(sdk in run("pip", "freeze") for sdk in ("boto", "azure"))
    assert "Node-hours" in run("gpuyard", "simulate", "--example", "--boot-time", "5m")
    assert "nvidia.com/gpu=1" in run("gpuyard", "inspect", "--simulate", "t4:1")

    demo = "gpuyard", "demo", "--simulate", *(("--binaries", BINARIES) if BINARIES else ())
    assert "pip install 'gpuyard[sandbox]'" in run(*demo, status=1)
    run(*install, "gpuyard[sandbox]")
    shown = run(*demo)
    assert "GPU 0: NVIDIA H100 80GB HBM3 (UUID: GPU-" in shown
    assert "3g.40gb" in shown
