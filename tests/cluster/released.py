"""The last release's command, chart and image, from this repository's history."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

from gpuyard.sandbox import images, programs
from gpuyard.sandbox.images import python
from tests.cluster.helpers import BINARIES

COMMIT = "679b231"
REPOSITORY = Path(__file__).parents[2]
# The simulator, and the package of helpers that it imports and the release lacks.
SIMULATOR = f"{python.PACKAGE}/sandbox/simulator/", f"{python.PACKAGE}/runtime/"


def unpack(folder):
    """Puts the release's `src` and `charts` there."""
    command = ["git", "-C", REPOSITORY, "archive", COMMIT, "src", "charts"]
    archive = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    subprocess.run(["tar", "-xC", folder], input=archive, check=True)
    return folder


def package_files(folder):
    """Returns the release's files with today's simulator, which plays the nodes' driver."""
    home = folder / "src/gpuyard"
    files = (each for each in home.rglob("*") if each.is_file())
    old = {f"{python.PACKAGE}/{each.relative_to(home)}": each.read_bytes() for each in files}
    today = python.package_files()
    return old | {name: today[name] for name in today if name.startswith(SIMULATOR)}


def load_image(sandbox, files):
    """Gives the nodes a gpuyard image with these files as its package, and returns its name."""
    with mock.patch.object(python, "package_files", return_value=files):
        built = images.build(programs.ensure(BINARIES))
    sandbox.load(built.archives[-1])
    return built.gpuyard


def install(folder, sandbox, *args):
    """Runs the `gpuyard install` of the release that is unpacked in `folder`."""
    command = [sys.executable, "-c", "from gpuyard.cli.main import main; main()", "install"]
    environment = os.environ | {"PYTHONPATH": str(folder / "src")}
    subprocess.run(
        [*command, "--kubeconfig", sandbox.kubeconfig, *args], env=environment, check=True
    )
