"""A simulated machine's kernel log: a plain file with the records that /dev/kmsg would give."""

from __future__ import annotations

import os
import time

NAME = "kmsg"

_WARNING = 4
# The kernel gives this facility to a record that a process writes with the kernel's own.
_USER_FACILITY = 1


def clear(directory: str) -> None:
    """Empties the log of the machine in `directory`. The file keeps its inode, for bind mounts."""
    with open(os.path.join(directory, NAME), "wb"):
        pass


def append(directory: str, message: str, *, from_process: bool = False) -> None:
    """Adds a record. The caller holds the lock on the machine's state."""
    priority = _WARNING | (_USER_FACILITY << 3 if from_process else 0)
    text = "".join(
        chr(byte) if 32 <= byte < 127 and byte != ord("\\") else f"\\x{byte:02x}"
        for byte in message.encode()
    )
    with open(os.path.join(directory, NAME), "a+b") as log:
        log.seek(0)
        sequence = sum(1 for _ in log)
        log.write(f"{priority},{sequence},{int(time.monotonic() * 1e6)},-;{text}\n".encode())
