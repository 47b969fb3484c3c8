"""Reads the driver's Xid and SXid errors from the kernel log, /dev/kmsg.

NVML has no event for some Xids, such as 119, and none for the errors of NVSwitches (SXids). The log
also keeps the errors that were raised while nobody listened. Its format is described in the
kernel's Documentation/ABI/testing/dev-kmsg.
"""

import os
import re
import stat
import time
from collections.abc import Iterator

from msgspec import Struct

from gpuyard.host.root import Root
from gpuyard.model.health import DriverEvent

PATH = "/dev/kmsg"

# Each read returns one record, and fails if the record does not fit.
_MAX_RECORD_BYTES = 8192
# The priority is the facility times 8, plus the level. The kernel's own facility is 0, and the
# kernel gives another to every record that a process writes. So only 0 to 7 are accepted.
_RECORD = re.compile(rb"[0-7],(\d{1,20}),(\d{1,20}),[^;]*;(.*)")
# A process chooses its own name, which is part of many messages, so each pattern begins at the
# message's start. The kernel escapes line breaks within a message.
_XID = re.compile(
    rb"NVRM: Xid \((?:PCI:)?([0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2})"
    rb"(?: GPU-I:(\d{1,5})(?: GPU-CI:(\d{1,5}))?)?\): (\d{1,5}),"
)
_NVLINK_SEVERITY = re.compile(rb" (Fatal|Nonfatal) +XC\d+ i\d+ Link -?\d+ \([0-9a-fx ]*\)\s*$")
# Further lines repeat the code with details, and have no severity in this place.
_SXID = re.compile(
    rb"nvidia-nvswitch\d+: SXid \(PCI:([0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7])\): "
    rb"(\d{1,5}), (Fatal|Non-fatal),"
)


class LoggedError(Struct, frozen=True):
    """An Xid of a GPU, or an SXid of an NVSwitch, as the kernel has logged it."""

    # The record's number, which rises by one with each record of this boot.
    sequence: int
    seconds_after_boot: float
    event: DriverEvent
    is_sxid: bool = False

    def age(self) -> float:
        """Returns how many seconds ago the error was logged. The two clocks drift a little."""
        return max(0.0, time.monotonic() - self.seconds_after_boot)


def parse(line: bytes) -> LoggedError | None:
    """Returns the error in one line of /dev/kmsg, or None for any other line."""
    if b"Xid" not in line or not (record := _RECORD.match(line)):
        return None
    sequence, seconds, message = int(record[1]), int(record[2]) / 1e6, record[3]
    if sxid := _SXID.match(message):
        event = DriverEvent(sxid[1].decode(), int(sxid[2]), fatal=sxid[3] == b"Fatal")
        return LoggedError(sequence, seconds, event, is_sxid=True)
    if not (xid := _XID.match(message)):
        return None
    gpu_instance, compute_instance = (int(each) if each else None for each in xid.group(2, 3))
    severity = _NVLINK_SEVERITY.search(message)
    fatal = severity[1] == b"Fatal" if severity else None
    # The driver leaves out the PCI function, which is 0 for a GPU.
    event = DriverEvent(f"{xid[1].decode()}.0", int(xid[4]), gpu_instance, compute_instance, fatal)
    return LoggedError(sequence, seconds, event)


class KernelLog:
    """A machine's kernel log, open for reading from the oldest record that the kernel has kept."""

    def __init__(self, root: Root) -> None:
        """Raises OSError if the log cannot be opened."""
        # Some nested nodes link /dev/kmsg to the console, whose input must not be read.
        self._file = os.open(root / PATH, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        # How often the kernel has overwritten records before they were read.
        self.overruns = 0
        self._partial_line = b""

    def fileno(self) -> int:
        return self._file

    @property
    def is_plain_file(self) -> bool:
        """Whether a file stands in for the device. A file does not signal new records."""
        return stat.S_ISREG(os.fstat(self._file).st_mode)

    def read(self) -> Iterator[LoggedError]:
        """Yields the errors among the records since the last call, and never waits for more."""
        while True:
            try:
                data = os.read(self._file, _MAX_RECORD_BYTES)
            except BlockingIOError:
                return
            except BrokenPipeError:
                self.overruns += 1  # The next read gives the oldest record that is left.
                continue
            if not data:
                return
            *lines, self._partial_line = (self._partial_line + data).split(b"\n")
            yield from filter(None, map(parse, lines))

    def close(self) -> None:
        os.close(self._file)
