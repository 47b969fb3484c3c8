"""Creates and removes the device nodes in /dev that the simulated kernel modules provide."""

from __future__ import annotations

import os
import stat
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from . import driver, kernel

if TYPE_CHECKING:
    from .schema import State

_MAJORS = (kernel.GPU_MAJOR, kernel.UVM_MAJOR, kernel.CAPS_MAJOR)
_VIDEO_GROUP = 44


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


def follow_modules(root: Path, state: State) -> None:
    """Creates the device nodes of the loaded extra modules, as udev does, and removes the rest."""
    if state["scratch"]:
        return
    dev, loaded = _directory(root, "/"), state["other_modules"]
    # The simulator has one major to spare, which GDRCopy shares.
    minors = {"gdrdrv": 255} if "gdrdrv" in loaded else {}
    links = {}
    for card in state["cards"] if kernel.DRM in loaded else ():
        for name, minor in kernel.drm_minors(card).items():
            minors[f"dri/{name}"] = minor
            kind = "card" if name.startswith("card") else "render"
            links[f"dri/by-path/pci-{card['address']}-{kind}"] = f"../{name}"
    for path in [*dev.glob("dri/by-path/*"), *dev.glob("dri/*"), dev / "gdrdrv"]:
        simulated = path.is_char_device() and os.major(path.stat().st_rdev) == kernel.DRM_MAJOR
        if simulated and str(path.relative_to(dev)) not in minors | links:
            path.unlink()
    for name, minor in minors.items():
        if not (path := dev / name).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            os.mknod(path, stat.S_IFCHR, os.makedev(kernel.DRM_MAJOR, minor))
            os.chown(path, 0, 0 if name == "gdrdrv" else _VIDEO_GROUP)
            path.chmod(0o666 if name == "gdrdrv" else 0o660)
    for name, target in links.items():
        if not (path := dev / name).is_symlink():
            path.parent.mkdir(exist_ok=True)
            path.symlink_to(target)


def remove(root: Path) -> None:
    """Remove the nodes of the simulated modules, whoever made them, and no others."""
    for driver_root in ("/", driver.CONTAINER_ROOT):
        directory = _directory(root, driver_root)
        for path in [*directory.glob("nvidia*"), *directory.glob("nvidia-caps/*")]:
            status = path.lstat()
            if stat.S_ISCHR(status.st_mode) and os.major(status.st_rdev) in _MAJORS:
                path.unlink()
