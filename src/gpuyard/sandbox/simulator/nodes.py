"""The device nodes that exist as soon as the driver is loaded."""

from __future__ import annotations

import os
import stat
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from . import driver, kernel

if TYPE_CHECKING:
    from .schema import State

_MAJORS = (kernel.GPU_MAJOR, kernel.UVM_MAJOR, kernel.CAPS_MAJOR)


def _directory(root: Path, driver_root: str) -> Path:
    # A driver container makes its nodes in its own /dev.
    base = driver_root if driver_root == driver.CONTAINER_ROOT else "/"
    return driver.inside(root, PurePosixPath(base.lstrip("/"), "dev/nvidiactl")).parent


def create(root: Path, state: State) -> None:
    """Make nvidiactl and a node for each card, if this process may."""
    if state["scratch"] or not state["module"] or not state["installed"]:
        return
    directory = _directory(root, state["installed"]["root"])
    directory.mkdir(parents=True, exist_ok=True)
    minors = {f"nvidia{card['minor']}": card["minor"] for card in state["cards"] if card["driven"]}
    for name, minor in (minors | {"nvidiactl": 255}).items():
        try:
            os.mknod(directory / name, stat.S_IFCHR, os.makedev(kernel.GPU_MAJOR, minor))
        except FileExistsError:
            continue
        except PermissionError:
            return
        (directory / name).chmod(0o666)


def remove(root: Path) -> None:
    """Remove the nodes of the simulated modules, whoever made them, and no others."""
    for driver_root in ("/", driver.CONTAINER_ROOT):
        directory = _directory(root, driver_root)
        for path in [*directory.glob("nvidia*"), *directory.glob("nvidia-caps/*")]:
            status = path.lstat()
            if stat.S_ISCHR(status.st_mode) and os.major(status.st_rdev) in _MAJORS:
                path.unlink()
