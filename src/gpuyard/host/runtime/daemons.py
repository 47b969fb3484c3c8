"""Finds the running containerd and CRI-O processes, and their command lines, in /proc."""

import mmap
import os
import re
import time
from collections.abc import Sequence

from msgspec import Struct

from gpuyard.host.root import Root

_RUNTIME_BY_PROGRAM = {"containerd": "containerd", "crio": "cri-o"}


class Daemon(Struct, frozen=True, kw_only=True):
    """A container runtime's process. `runtime` is its name as a Node's status spells it."""

    runtime: str
    pid: str
    start_ticks: int
    program: str
    arguments: tuple[str, ...]

    @property
    def started(self) -> float:
        """The process's start in Unix seconds. The boot time in /proc/stat is too coarse."""
        boot = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        return boot + self.start_ticks / os.sysconf("SC_CLK_TCK")

    def is_running(self, root: Root) -> bool:
        """Whether this process still runs, and not another process with the same PID."""
        return _start_ticks(root, self.pid) == self.start_ticks

    def option(self, *names: str) -> str | None:
        """Returns the value of the command-line option with one of these names."""
        return _option(self.arguments, *names)


def find(root: Root) -> tuple[list[Daemon], set[str]]:
    """Returns the node's own runtime processes, and the containerd sockets that pods run under."""
    daemons, sockets = [], set()
    for pid in filter(str.isdigit, root.names("/proc")):
        name = root.read(f"/proc/{pid}/comm")
        if (name not in _RUNTIME_BY_PROGRAM and name != "containerd-shim") or _is_nested(root, pid):
            continue
        arguments = tuple(root.read(f"/proc/{pid}/cmdline").split("\0"))
        if name == "containerd-shim":
            if _option(arguments, "namespace") == "k8s.io":
                sockets.add(root.resolve(_option(arguments, "address") or ""))
        elif (ticks := _start_ticks(root, pid)) is not None:
            daemons.append(
                Daemon(
                    runtime=_RUNTIME_BY_PROGRAM[name],
                    pid=pid,
                    start_ticks=ticks,
                    program=_program(root, pid),
                    arguments=arguments,
                )
            )
    return daemons, sockets


def containerd_release(root: Root, daemon: Daemon) -> tuple[int, ...]:
    """Returns the oldest release that a containerd can be, from the Go names in its program.

    The program is only read, never executed.
    """
    try:
        with (
            (root / f"/proc/{daemon.pid}/exe").open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as program,
        ):
            if program.find(b"github.com/containerd/containerd/v2") >= 0:
                return (2, 0, 0)
            return (1, 7, 2) if program.find(b'toml:"enable_cdi"') >= 0 else (1, 6, 0)
    except (OSError, ValueError):
        return ()


def _is_nested(root: Root, pid: str) -> bool:
    """Whether the process is a user's or a container's, as under rootless Docker or kind."""
    status = root.read(f"/proc/{pid}/status")
    return bool(re.search(r"(?m)^(NSpid:\s+\d+[ \t]+\d|Uid:\s+[1-9])", status))


def _start_ticks(root: Root, pid: str) -> int | None:
    fields = root.read(f"/proc/{pid}/stat").rpartition(")")[2].split()
    return int(fields[19]) if len(fields) > 19 else None


def _program(root: Root, pid: str) -> str:
    try:
        return os.readlink(root / f"/proc/{pid}/exe")
    except OSError:
        return ""


def _option(arguments: Sequence[str], *names: str) -> str | None:
    """Returns an option's last value. Go takes one dash or two, and `=` or a separate word."""
    found = None
    for word, following in zip(arguments, (*arguments[1:], ""), strict=True):
        name, equals, value = word.lstrip("-").partition("=")
        if word.startswith("-") and name in names:
            found = value if equals else following
    return found
