"""The system calls for namespaces and mounts, which Python 3.11 lacks, and the mount table."""

import ctypes
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

NEWNS = 0x00020000
NEWCGROUP = 0x02000000
NEWUTS = 0x04000000
NEWIPC = 0x08000000
NEWPID = 0x20000000
NEWNET = 0x40000000

RDONLY = 1
REMOUNT = 1 << 5
BIND = 1 << 12
REC = 1 << 14
PRIVATE = 1 << 18
SLAVE = 1 << 19
SHARED = 1 << 20
_DETACH = 2

_PR_CAPBSET_DROP = 24
_CAP_SYS_MODULE = 16

_libc = ctypes.CDLL(None, use_errno=True)


class Mount(NamedTuple):
    """One line of /proc/self/mountinfo. `root` is the mounted directory within its file system."""

    root: Path
    point: Path
    type: str
    options: frozenset[str]


def mount_table() -> list[Mount]:
    return parse_mountinfo(os.fsdecode(Path("/proc/self/mountinfo").read_bytes()))


def parse_mountinfo(text: str) -> list[Mount]:
    def path(field: str) -> Path:
        return Path(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field))

    mounts = []
    for line in filter(None, text.split("\n")):
        fields = line.split(" ")
        type, _, options = fields[fields.index("-") + 1 :][:3]
        mounts.append(Mount(path(fields[3]), path(fields[4]), type, frozenset(options.split(","))))
    return mounts


def unshare(flags: int) -> None:
    _check(_libc.unshare(flags), "unshare")


def setns(descriptor: int, kind: int) -> None:
    _check(_libc.setns(descriptor, kind), "setns")


@contextmanager
def namespace(pid: int, kind: str) -> Iterator[int]:
    """Opens a file descriptor for one of a process's namespaces, such as `net`."""
    descriptor = os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def mount(
    source: str | Path, target: str | Path, type: str = "", flags: int = 0, options: str = ""
) -> None:
    paths = os.fsencode(source), os.fsencode(target)
    result = _libc.mount(*paths, type.encode(), ctypes.c_ulong(flags), options.encode())
    _check(result, f"mount {source} on {target}")


def set_flags(target: str | Path, flags: int) -> None:
    """Replaces the flags of one mount, and leaves other mounts of the same file system alone."""
    mount("none", target, flags=REMOUNT | BIND | flags)


def detach(target: str | Path) -> None:
    _check(_libc.umount2(os.fsencode(target), _DETACH), f"unmount {target}")


def pivot_root(new: Path, old: Path) -> None:
    _check(_libc.pivot_root(os.fsencode(new), os.fsencode(old)), "pivot_root")
    os.chdir("/")


def forbid_module_changes() -> None:
    """Keeps every program started from now on from loading or unloading kernel modules."""
    _check(_libc.prctl(_PR_CAPBSET_DROP, ctypes.c_ulong(_CAP_SYS_MODULE), 0, 0, 0), "prctl")


def _check(result: int, action: str) -> None:
    if result != 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{action}: {os.strerror(number)}")
