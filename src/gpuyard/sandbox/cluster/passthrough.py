"""Passes this machine's real GPUs and driver through to a `host` node."""

import os
import stat
from pathlib import Path

from gpuyard.errors import GpuyardError
from gpuyard.host.driver import find_driver
from gpuyard.sandbox.cluster.plan import Bind


def driver_files() -> list[str]:
    """Returns the paths of this machine's driver files, or raises if it has no driver."""
    driver = find_driver(Path("/"))
    if driver is None:
        raise GpuyardError(
            "A `host` node needs this machine's NVIDIA driver, and none was found.",
            "Run `gpuyard inspect` to see what is missing, or use simulated GPUs.",
        )
    return driver.paths()


def mark_read_only(root: Path) -> None:
    """Creates the marker file that tells the agent never to change a GPU's settings."""
    marker = root / "etc/gpuyard/read-only"
    marker.parent.mkdir(parents=True, exist_ok=True)
    marker.touch()


def copy_devices(source: Path, target: Path) -> None:
    """Makes the NVIDIA device nodes of the /dev at `source` again in the one at `target`."""
    for device in (*source.glob("nvidia*"), *source.glob("nvidia*/*")):
        found = device.stat()
        if stat.S_ISCHR(found.st_mode):
            copy = target / device.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            os.mknod(copy, found.st_mode, found.st_rdev)
            copy.chmod(stat.S_IMODE(found.st_mode))


def share_kernel_log(target: Path) -> None:
    """Makes kmsg in the /dev at `target`, for the driver's Xids. Other nodes simulate their log."""
    os.mknod(target / "kmsg", stat.S_IFCHR | 0o444, os.makedev(1, 11))


def mirror(paths: list[str]) -> tuple[list[Bind], dict[str, str]]:
    """Returns the read-only mounts and symbolic links that show each file at its own path."""
    binds, links = [], {}
    for path in map(Path, paths):
        # A link that leads through others' links, such as /etc/alternatives, would dangle.
        if path.is_symlink() and os.path.normpath(path.parent / path.readlink()) in paths:
            links[str(path)] = str(path.readlink())
        elif path.exists():
            binds.append(Bind(str(path.resolve()), str(path)))
    return binds, links
