"""Collects the Xid and SXid errors that the driver reports, from NVML and from the kernel log."""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress

from gpuyard.agent.observe.discovery import Discovery
from gpuyard.agent.observe.xid_merger import XidMerger
from gpuyard.agent.observed import NewXids, Scan
from gpuyard.host import kernel_log
from gpuyard.host.kernel_log import KernelLog, LoggedError
from gpuyard.host.nvml.client import Nvml
from gpuyard.host.root import Root
from gpuyard.model import health, problems, xids
from gpuyard.model.hardware import Gpu
from gpuyard.model.health import DriverEvent
from gpuyard.runtime.clock import Clock
from gpuyard.runtime.trigger import Trigger

log = logging.getLogger(__name__)

# For a log that cannot signal new records. Each NVML event prompts a read too.
_POLL_SECONDS = 5.0
# An application may raise thousands of Xids, so the position after them is saved only this often.
_SAVE_SECONDS = 5.0
_TICK_SECONDS = 0.5
_MAX_EARLY_EVENTS = 1000


class XidMonitor:
    """Counts every Xid, and keeps those that are faults until a reconcile has recorded them.

    `position` is the sequence number of the last error that an earlier agent took from the kernel
    log in this boot, or None if the checkpoint has none.
    """

    def __init__(
        self,
        root: Root,
        position: int | None,
        nvml: Nvml,
        discovery: Discovery,
        clock: Clock,
        on_change: Callable[[], None],
    ) -> None:
        self._merger = XidMerger()
        self.counts, self.last_xid = self._merger.counts, self._merger.last_xid
        self.notice_counts = self._merger.notice_counts
        # By the NVSwitch's PCI address, the SXid, and whether it was fatal.
        self.sxid_counts: Counter[tuple[str, int, bool]] = Counter()
        self._root, self._discovery, self._clock = root, discovery, clock
        self._on_change = on_change
        self._log: KernelLog | None = None
        self._polls = True
        self._position = self._recorded_position = position
        self._remapped: set[str] = set()
        self._caught_up = False
        self._early_events: deque[DriverEvent] = deque(maxlen=_MAX_EARLY_EVENTS)
        self._wake = Trigger()
        nvml.on_event = self._handle_event

    @property
    def reads_kernel_log(self) -> bool | None:
        """Whether the kernel log is open. None until the agent's first reconcile."""
        return self._log is not None if self._caught_up else None

    def observe(self, scan: Scan) -> NewXids:
        """Returns what is new since `mark_recorded`.

        The first call reads the log so far, so that no GPU is advertised before its Xids are known.
        """
        if not self._caught_up:
            self._catch_up(scan)
        return NewXids(
            faults=self._merger.faults(self._clock.monotonic()),
            remapped=frozenset(self._remapped),
            fatal_sxids=tuple((at, code) for at, code, fatal in self.sxid_counts if fatal),
            log_position=self._position_to_save(),
        )

    def mark_recorded(self) -> None:
        self._merger.clear_faults()
        self._remapped.clear()
        self._recorded_position = self._position_to_save()

    async def run(self) -> None:
        """Does what waits for a time: held lines, saving the position, and polling."""
        next_save = 0.0
        try:
            while True:
                unsaved = self._position != self._recorded_position
                idle_seconds = _POLL_SECONDS if self._polls else None
                await self._wake.wait(_TICK_SECONDS if unsaved else idle_seconds)
                self._read_log()
                self._merger.release_held_lines(now := self._clock.monotonic())
                self._announce_faults()
                if self._position != self._recorded_position and now >= next_save:
                    next_save = now + _SAVE_SECONDS
                    self._on_change()
        finally:
            self._close_log()

    def _catch_up(self, scan: Scan) -> None:
        self._caught_up = True
        try:
            self._log = KernelLog(self._root)
        except OSError as error:
            self._give_up_log(error)
        now, saved = self._clock.monotonic(), self._position
        last_faults: dict[str, LoggedError] = {}
        if self._log:
            self._position = -1 if saved is None else saved
        for each in self._logged_errors():
            if saved is None:
                if not each.is_sxid and health.xid_fault(each.event.xid or 0, each.event.fatal):
                    last_faults[each.event.address] = each
            elif each.sequence > saved:
                self._add_logged(each, now - each.age())
        for address, each in last_faults.items():
            if (gpu := self._gpu(address)) and each.event.xid and _shows_fault(scan, address):
                self._merger.add_old_line(gpu, each.event.xid, each.event, now - each.age())
        while self._early_events:
            self._handle_event(self._early_events.popleft())
        self._merger.release_held_lines(float("inf"))
        self._watch_log()

    def _watch_log(self) -> None:
        if not self._log:
            return
        log.info("Reading Xids from the kernel log, %s.", kernel_log.PATH)
        if not self._log.is_plain_file:
            with suppress(PermissionError):  # Another device, such as /dev/null, is in its place.
                asyncio.get_running_loop().add_reader(self._log, self._read_log)
                self._polls = False
        self._wake()

    def _logged_errors(self) -> Iterator[LoggedError]:
        if not (opened := self._log):
            return
        overruns = opened.overruns
        try:
            for each in opened.read():
                self._position = max(self._position or 0, each.sequence)
                yield each
        except OSError as error:
            self._give_up_log(error)
        if opened.overruns != overruns:
            log.warning("The kernel overwrote unread records of its log. Checking every GPU.")
            self._discovery.rescan()

    def _read_log(self) -> None:
        position = self._position
        for each in self._logged_errors():
            self._add_logged(each, self._clock.monotonic())
        if self._position != position:
            self._announce_faults()
            self._wake()

    def _add_logged(self, error: LoggedError, time: float) -> None:
        line, code = error.event, error.event.xid or 0
        if error.is_sxid:
            self.sxid_counts[line.address, code, bool(line.fatal)] += 1
            if line.fatal:
                self._discovery.rescan()  # The GPUs' own signals show which of them are affected.
        elif gpu := self._gpu(line.address):
            self._merger.add_line(gpu, code, line, time, error.sequence)
            self._note_side_effects(gpu, code)

    def _handle_event(self, event: DriverEvent) -> None:
        # The driver logs an error before it sends the event, which may not have the Xid.
        self._read_log()
        if event.xid is None or not (gpu := self._gpu(event.address)):
            self._discovery.rescan()
        elif not self._caught_up:
            self._early_events.append(event)
        elif not (self._log and event.xid in xids.WITH_SEVERITY):  # Its line says more.
            self._merger.add_event(gpu, event.xid, event, self._clock.monotonic())
            self._note_side_effects(gpu, event.xid)
            self._announce_faults()

    def _note_side_effects(self, gpu: Gpu, code: int) -> None:
        if code == xids.ROW_REMAPPED:
            self._remapped.add(gpu.uuid)
        if code in (xids.ROW_REMAPPED, xids.RECOVERY_ACTION_CHANGED):
            self._discovery.rescan()

    def _announce_faults(self) -> None:
        if self._merger.has_faults:
            self._on_change()
            self._discovery.rescan()

    def _position_to_save(self) -> int | None:
        """Stays before a line that is still held, so that the next agent would read it again."""
        held = self._merger.first_held_sequence
        return self._position if held is None else held - 1

    def _gpu(self, address: str) -> Gpu | None:
        card = self._discovery.known_cards.get(address)
        return card.gpu if card else None

    def _give_up_log(self, error: OSError) -> None:
        log.warning(
            "Cannot read the node's %s: %s. Xids that have no NVML event, such as 119, will show "
            "only by their effects.",
            kernel_log.PATH,
            error.strerror,
        )
        self._close_log()
        self._position, self._polls = None, False

    def _close_log(self) -> None:
        if self._log:
            asyncio.get_running_loop().remove_reader(self._log)
            self._log.close()
            self._log = None


def _shows_fault(scan: Scan, address: str) -> bool:
    """Whether the driver still reports a fault of the card at `address`."""
    card = next((card for card in scan.hardware.cards if card.pci.address == address), None)
    if card and card.problem:
        return card.problem.reason in (problems.LOST, problems.HUNG)
    sample = scan.health_samples.get(address)
    return sample is not None and any(
        fault.recovery != "retest" for fault in health.faults(sample, sample)
    )
