"""Gets the programs that conda-forge lacks from the distribution's packages, or from the host."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from gpuyard.errors import GpuyardError
from gpuyard.sandbox.programs import apt
from gpuyard.sandbox.programs.catalog import DISTRIBUTION_PACKAGES, Progress, defect

_FOLDERS = {"bin": ("usr/bin", "bin"), "cni": ("usr/lib/cni", "usr/libexec/cni", "opt/cni/bin")}


def fetch(into: Path, progress: Progress) -> None:
    """Put working copies of the files of DISTRIBUTION_PACKAGES under `into`."""
    with tempfile.TemporaryDirectory(dir=into) as scratch:
        tree, unfetched = None, None
        try:
            tree = apt.unpack(list(DISTRIBUTION_PACKAGES), Path(scratch), progress)
        except GpuyardError as error:
            unfetched = error.message
        lacking = {}
        for package, files in DISTRIBUTION_PACKAGES.items():
            fetched = _take(files, tree, [], into) if tree else unfetched
            if fetched and (local := _take(files, Path("/"), os.get_exec_path(), into)):
                lacking[package] = f"{package} could not be fetched ({fetched}), and here {local}."
    if lacking:
        raise GpuyardError(
            " ".join(lacking.values()),
            f"Install {', '.join(lacking)}, or pass a folder of programs with --binaries.",
        )


def _take(files: Sequence[str], root: Path, path: Sequence[str], into: Path) -> str | None:
    """Copy one package's files from under `root`. Returns what is wrong with them, if anything."""
    for file in files:
        kind, name = file.split("/")
        folders = [*(path if kind == "bin" else ()), *(root / folder for folder in _FOLDERS[kind])]
        source = shutil.which(name, path=os.pathsep.join(map(str, folders)))
        if source is None:
            return f"{name} is missing"
        (into / kind).mkdir(exist_ok=True)
        shutil.copyfile(source, into / file).chmod(0o755)
        if problem := defect(into / file):
            return f"{name} {problem}"
    return None
