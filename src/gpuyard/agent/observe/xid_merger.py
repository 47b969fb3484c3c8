"""Merges the two reports of each Xid: its line in the kernel log, and its NVML event.

Either may be missing, and each knows something that the other does not. Only the line has the
severity of an NVLink error. On GPUs that run their firmware on the GSP, only the event names the
MIG instance.
"""

import logging
from collections import Counter
from dataclasses import dataclass

from msgspec.structs import replace

from gpuyard.agent.observed import XidFault
from gpuyard.model import health, xids
from gpuyard.model.hardware import Gpu
from gpuyard.model.health import DriverEvent, Fault

log = logging.getLogger(__name__)

# Reports of one code on one GPU that follow each other this closely belong to one burst.
BURST_SECONDS = 5.0
# How long a line about a partitioned GPU waits for the event that may confine it to one slice.
ATTRIBUTION_SECONDS = 2.0


@dataclass
class _Burst:
    counter: Counter[tuple[str, int]]
    last_time: float
    lines: int = 0
    events: int = 0


@dataclass(frozen=True)
class _HeldLine:
    gpu: Gpu
    fault: Fault
    time: float
    sequence: int


class XidMerger:
    """Counts each Xid once, and collects the faults. All times are by the monotonic clock."""

    def __init__(self) -> None:
        # By GPU UUID and Xid.
        self.counts: Counter[tuple[str, int]] = Counter()
        # The NVLink errors that are not fatal, which share their codes with those that are.
        self.notice_counts: Counter[tuple[str, int]] = Counter()
        self.last_xid: dict[str, int] = {}
        self._bursts: dict[tuple[str, int, bool], _Burst] = {}
        self._held: dict[tuple[str, int], _HeldLine] = {}
        # With its time, by device and reason, because a broken GPU can repeat an Xid without end.
        self._faults: dict[tuple[str, str], tuple[XidFault, float]] = {}

    @property
    def has_faults(self) -> bool:
        return bool(self._faults)

    @property
    def first_held_sequence(self) -> int | None:
        """The position in the kernel log of the first line that still waits for its event."""
        return min((line.sequence for line in self._held.values()), default=None)

    def add_line(self, gpu: Gpu, code: int, line: DriverEvent, time: float, sequence: int) -> None:
        """Adds a line of the kernel log. One error can have many, such as one for each SM."""
        burst = self._burst(gpu, code, line, time)
        burst.lines += 1
        if burst.lines == 1:
            log.info("GPU %d: Xid %d in the kernel log.", gpu.index, code)
        if not (fault := _fault(gpu, code, line)):
            return
        if gpu.instances and line.gpu_instance is None:
            if not burst.events:
                self._held.setdefault((gpu.uuid, code), _HeldLine(gpu, fault, time, sequence))
        elif burst.lines > burst.events:
            self._add_fault(gpu, line, fault, time)

    def add_event(self, gpu: Gpu, code: int, event: DriverEvent, time: float) -> None:
        """Adds an event of NVML."""
        burst = self._burst(gpu, code, event, time)
        burst.events += 1
        if burst.events == 1:
            log.info("GPU %d: Xid %d as an NVML event.", gpu.index, code)
        else:
            burst.counter[gpu.uuid, code] += 1
        held = self._held.pop((gpu.uuid, code), None)
        fault = _fault(gpu, code, event)
        if fault and (gpu.instances or burst.events > burst.lines):
            self._add_fault(gpu, event, fault, time)
        elif held:
            self._add_fault(gpu, event, held.fault, time)

    def add_old_line(self, gpu: Gpu, code: int, line: DriverEvent, time: float) -> None:
        """Adds a line from before the first agent. It only names a fault that the driver shows."""
        self._burst(gpu, code, line, time).lines += 1
        if fault := _fault(gpu, code, line):
            self._add_fault(gpu, line, replace(fault, recovery="retest", ended_work=False), time)

    def release_held_lines(self, now: float) -> None:
        """Blames the whole GPU for each line whose event has not come.

        The error may still be one slice's, so the driver has to say if all work has ended.
        """
        for key, line in list(self._held.items()):
            if now - line.time >= ATTRIBUTION_SECONDS:
                del self._held[key]
                fault = replace(line.fault, ended_work=False)
                self._add_fault(line.gpu, DriverEvent(""), fault, line.time)

    def faults(self, now: float) -> tuple[XidFault, ...]:
        """Returns the faults since the last `clear_faults`, in the order of their arrival."""
        return tuple(replace(fault, age=now - time) for fault, time in self._faults.values())

    def clear_faults(self) -> None:
        self._faults.clear()

    def _burst(self, gpu: Gpu, code: int, report: DriverEvent, time: float) -> _Burst:
        """Returns the burst that a report belongs to. A new burst counts as one Xid."""
        is_notice = code in xids.WITH_SEVERITY and not report.fatal
        burst = self._bursts.get((gpu.uuid, code, is_notice))
        if not burst or time - burst.last_time > BURST_SECONDS:
            counter = self.notice_counts if is_notice else self.counts
            burst = self._bursts[gpu.uuid, code, is_notice] = _Burst(counter, time)
            counter[gpu.uuid, code] += 1
        burst.last_time = max(burst.last_time, time)
        # Xid 154 only announces the recovery action for the error before it.
        if code != xids.RECOVERY_ACTION_CHANGED:
            self.last_xid[gpu.uuid] = code
        return burst

    def _add_fault(self, gpu: Gpu, report: DriverEvent, fault: Fault, time: float) -> None:
        for uuid, name in _affected_devices(gpu, report).items():
            self._faults.setdefault((uuid, fault.reason), (XidFault(uuid, name, fault), time))


def _fault(gpu: Gpu, code: int, report: DriverEvent) -> Fault | None:
    fault = health.xid_fault(code, report.fatal)
    if fault and code == xids.DOUBLE_BIT_ERROR:
        # The GPUs that have MIG also contain most memory errors, so that other work goes on. If
        # they cannot, the driver raises Xid 95 and asks for a reset.
        return replace(fault, ended_work=not gpu.mig_capable or report.gpu_instance is not None)
    return fault


def _affected_devices(gpu: Gpu, report: DriverEvent) -> dict[str, str]:
    """Returns the names of the slices that a report is confined to, or else the GPU's, by UUID."""
    slices = {
        each.uuid: f"Slice {each.name} of GPU {gpu.index}"
        for instance in gpu.instances
        if instance.id == report.gpu_instance
        for each in instance.slices
        if report.compute_instance in (None, each.id)
    }
    return slices or {gpu.uuid: f"GPU {gpu.index}"}
