"""Keeps nouveau from loading on a machine, so that NVIDIA's driver can."""

import shlex
import subprocess
from collections.abc import Sequence

from msgspec import Struct

from gpuyard.errors import GpuyardError
from gpuyard.host.root import Root, write_if_changed

FILE = "/etc/modprobe.d/gpuyard-nouveau.conf"
CONTENT = """\
# Written by `gpuyard host prepare`, and removed by `gpuyard host prepare --undo`.
blacklist nouveau
options nouveau modeset=0
"""

_PROGRAM_DIRECTORIES = ("/usr/sbin", "/sbin", "/usr/bin", "/bin")
# For every installed kernel, since the next boot may be into another than the running one.
_REBUILDS = (
    ("update-initramfs", "-u", "-k", "all"),
    ("dracut", "--force", "--regenerate-all"),
    ("mkinitcpio", "--allpresets"),
)
_REBUILD_SECONDS = 1800


class Change(Struct, frozen=True):
    """A planned change: write `FILE` or, with `undo`, remove it.

    `rebuild` is the command that rebuilds the initramfs, and is empty if no such tool was found.
    """

    undo: bool
    rebuild: tuple[str, ...]


def plan(root: Root, *, undo: bool = False) -> Change | None:
    """Returns the change that blacklists nouveau, or undoes that. None if it is already done."""
    present = root.locate(FILE).exists()
    if present and root.read(root.resolve(FILE)) != CONTENT.strip():
        raise GpuyardError(
            f"{root.locate(FILE)} is not as gpuyard wrote it.",
            "Move it away, or keep it and rebuild the initramfs yourself.",
        )
    if present != undo:
        return None
    if (root / "/run/ostree-booted").exists():
        raise GpuyardError(
            "This machine boots from an OSTree image, whose initramfs is not rebuilt in place.",
            "Add the kernel argument modprobe.blacklist=nouveau; on OpenShift, in a MachineConfig.",
        )
    rebuilds = (
        (path, *arguments)
        for program, *arguments in _REBUILDS
        for directory in _PROGRAM_DIRECTORIES
        if root.locate(path := f"{directory}/{program}").is_file()
    )
    return Change(undo, next(rebuilds, ()))


def apply(root: Root, change: Change) -> None:
    """Writes or removes the blacklist file, and rebuilds the initramfs.

    If the rebuild fails, the file is restored, so that a second attempt does both steps again.
    """
    _set_file(root, present=not change.undo)
    try:
        if change.rebuild:
            _run(root, change.rebuild)
    except BaseException:
        _set_file(root, present=change.undo)
        raise


def nouveau_loaded(root: Root) -> bool:
    """Whether the nouveau kernel module is loaded."""
    return (root / "/sys/module/nouveau").is_dir()


def _set_file(root: Root, *, present: bool) -> None:
    path = root.locate(FILE)
    try:
        if present:
            write_if_changed(path, CONTENT.encode())
        else:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise GpuyardError(
            f"Cannot change {path}: {error.strerror}.", "Run this as root, where /etc is writable."
        ) from error


def _run(root: Root, command: Sequence[str]) -> None:
    inside = command if root.path.samefile("/") else ["chroot", str(root.path), *command]
    try:
        subprocess.run(inside, check=True, stdin=subprocess.DEVNULL, timeout=_REBUILD_SECONDS)
    except (OSError, subprocess.SubprocessError) as error:
        raise GpuyardError(
            f"Cannot rebuild the initramfs, so {FILE} is as it was. {error}",
            f"See that /boot has room, and have `{shlex.join(command)}` succeed before a reboot.",
        ) from error
