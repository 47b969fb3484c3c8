"""Identifies and kills a process safely, even if its PID has been reused."""

import os
import select
import signal
from contextlib import suppress
from pathlib import Path

import msgspec

from gpuyard.errors import GpuyardError

_EXIT_SECONDS = 60


class Process(msgspec.Struct, frozen=True):
    """A process's identity: its PID, its start time and the machine's boot ID."""

    pid: int
    started: int  # in clock ticks since the boot
    boot_id: str

    @staticmethod
    def find(pid: int | str) -> "Process | None":
        """Returns the living process at /proc/`pid`, with the PID that this /proc gives it."""
        try:
            stat = Path(f"/proc/{pid}/stat").read_bytes()
        except (FileNotFoundError, ProcessLookupError):
            return None
        state, *fields = stat.rpartition(b")")[2].split()
        if state in (b"Z", b"X"):
            return None
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return Process(int(stat.split()[0]), int(fields[18]), boot_id)

    @staticmethod
    def recorded(file: Path) -> "Process | None":
        """Returns the process that `file` names, if that process still runs."""
        try:
            process = msgspec.json.decode(file.read_bytes(), type=Process)
        except (FileNotFoundError, msgspec.DecodeError):
            return None
        return process if process.running() else None

    def running(self) -> bool:
        return Process.find(self.pid) == self

    def kill(self) -> None:
        """Kills the process and waits for it. Killing a PID 1 ends its whole namespace."""
        try:
            handle = os.pidfd_open(self.pid)
        except ProcessLookupError:
            return
        try:
            # Checked after the handle pinned the process, so the signal cannot hit another.
            if not self.running():
                return
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(handle, signal.SIGKILL)
            exited = select.poll()
            exited.register(handle, select.POLLIN)
            if not exited.poll(_EXIT_SECONDS * 1000):
                raise GpuyardError(
                    f"Process {self.pid} of the sandbox outlived SIGKILL by {_EXIT_SECONDS} s.",
                    "One of its children is stuck in the kernel: see `dmesg`, then try again.",
                )
        finally:
            os.close(handle)
