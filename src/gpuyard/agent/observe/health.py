"""Withdraws what has a fault, remembers it, and brings it back once it has proven itself."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Mapping

from gpuyard.agent.actuate.validation import check_if_idle
from gpuyard.agent.checkpoint import Checkpoint
from gpuyard.agent.observe.allocations import AllocationTracker
from gpuyard.agent.observe.discovery import Discovery
from gpuyard.api.gpunode import QUARANTINED, GpuNodeSpec
from gpuyard.host.nvml.client import Nvml
from gpuyard.model import health
from gpuyard.model.faults import ActiveFault, FaultHistory
from gpuyard.model.hardware import Card, Gpu, Hardware, Problem
from gpuyard.model.physical_devices import physical_units
from gpuyard.runtime.trigger import Trigger

# Between tests of one device, at first and at most.
_RETEST_SECONDS = (3.0, 300.0)


class Health:
    """`xids` counts by GPU UUID and code. `signals` has each GPU's verdict, or a slice's."""

    def __init__(
        self,
        nvml: Nvml,
        discovery: Discovery,
        books: AllocationTracker,
        state: Checkpoint,
        on_change: Callable[[], None],
    ) -> None:
        self.xids: Counter[tuple[str, int]] = Counter()
        self.last_xid: dict[str, int] = {}
        self.signals: dict[str, ActiveFault] = {}
        self._nvml = nvml
        self._discovery = discovery
        self._books = books
        self._state = state
        self._on_change = on_change
        self._retests: dict[str, Card] = {}
        self._wake = Trigger()
        nvml.on_event = self._take

    def review(self, hardware: Hardware, spec: GpuNodeSpec) -> Hardware:
        """`hardware` with a problem on each GPU and slice that has a verdict against it."""
        found: dict[str, Problem] = {}
        self._retests, self.signals = {}, {}
        for card in hardware.cards:
            if card.gpu:
                found |= self._judge(card, card.gpu, spec)
        for uuid, order in spec.quarantine.items():
            message = f"{order.by} took {uuid} out at {order.time}: {order.reason or 'no reason'}."
            found[uuid] = Problem(QUARANTINED, f"{message} `gpuyard gpu release` returns it.")
            self._retests.pop(uuid, None)
        # A slice's record ends with the slice. A card's is kept, as it may be put back.
        slices = {unit.uuid for unit in physical_units(hardware)}
        for uuid in [u for u in self._state.records if u.startswith("MIG-") and u not in slices]:
            del self._state.records[uuid]
        self._wake()
        return hardware.with_problems(found)

    def _judge(self, card: Card, gpu: Gpu, spec: GpuNodeSpec) -> dict[str, Problem]:
        uuids = [gpu.uuid, *(s.uuid for instance in gpu.instances for s in instance.slices)]
        record = self._state.records.setdefault(gpu.uuid, FaultHistory())
        vitals = None if card.problem else self._discovery.vitals.get(card.pci.address)
        if (order := spec.released.get(gpu.uuid)) and order.time != record.released:
            self._discovery.forget(card.pci.address)
            for uuid in uuids:
                self._state.records.pop(uuid, None)
            now = [fault.reason for fault in health.faults(vitals, vitals)] if vitals else []
            record = self._state.records[gpu.uuid] = FaultHistory(
                released=order.time, ignored_reasons=now
            )
        faults = self._read(record, gpu, vitals) if vitals else []
        found = {}
        if wait := next((fault for fault in faults if fault.transient), None):
            found[gpu.uuid] = Problem(wait.reason, wait.message, transient=True)
        for uuid in uuids:
            held = self._state.records.get(uuid)
            if not (held and (verdict := held.active_fault)):
                continue
            self.signals.setdefault(gpu.uuid, verdict)
            found[uuid] = verdict.problem
            if vitals and not faults and verdict.may_be_retested(vitals, self._epoch()):
                self._retests[uuid] = card
        return found

    def _read(
        self, record: FaultHistory, gpu: Gpu, vitals: health.HealthSample
    ) -> list[health.Fault]:
        record.baseline = health.best(record.baseline or vitals, vitals)
        faults = health.faults(vitals, record.baseline)
        record.ignored_reasons = [f.reason for f in faults if f.reason in record.ignored_reasons]
        faults = [fault for fault in faults if fault.reason not in record.ignored_reasons]
        for fault in faults:
            if not fault.transient:
                record.record_fault(fault, f"GPU {gpu.index}", time.time(), self._epoch())
        return faults

    def _epoch(self) -> str:
        driver = self._discovery.hardware.driver if self._discovery.hardware else None
        return f"{self._state.boot_id} {driver.version if driver else ''}"

    def _take(self, event: health.Event) -> None:
        card = self._state.cards.get(event.address)
        gpu, fault = card.gpu if card else None, None
        if gpu and event.xid is not None:
            self.xids[gpu.uuid, event.xid] += 1
            self.last_xid[gpu.uuid] = event.xid
            if not (fault := health.xid_fault(event.xid)):
                return  # The application's own doing, and there may be thousands.
            for uuid, name in _struck(gpu, event).items():
                record = self._state.records.setdefault(uuid, FaultHistory())
                record.record_fault(fault, name, time.time(), self._epoch())
            self._on_change()
        self._discovery.wake()

    async def run(self) -> None:
        tests: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                await self._wake.wait()
                for uuid in [u for u in tests if u not in self._retests or tests[u].done()]:
                    tests.pop(uuid).cancel()
                for uuid in self._retests.keys() - tests.keys():
                    tests[uuid] = tasks.create_task(self._retest(uuid))

    async def _retest(self, uuid: str) -> None:
        """A card's verdict is lifted when all its slices pass, at a moment when all are idle."""
        pause, longest = _RETEST_SECONDS
        while True:
            await asyncio.sleep(pause)
            if not (card := self._retests.get(uuid)):
                return
            record, seen = self._state.records[uuid], self.xids.total()
            parts = [unit.uuid for unit in physical_units(Hardware(cards=(card,)))]
            parts = [uuid] if uuid in parts else parts
            if any(holder.uuid in (uuid, *parts) for holder in self._books.workloads()):
                continue
            outcomes = [await check_if_idle(self._nvml, self._books, card, each) for each in parts]
            if (
                all(each in ("Passed", "Simulated") for each in outcomes)
                and seen == self.xids.total()
            ):
                record.active_fault = None
                self._on_change()
                return
            if any(isinstance(each, Problem) for each in outcomes):
                pause = min(2 * pause, longest)


def _struck(gpu: Gpu, event: health.Event) -> Mapping[str, str]:
    """The UUIDs that an event is about, with their names for people."""
    slices = {
        each.uuid: f"Slice {each.name} of GPU {gpu.index}"
        for instance in gpu.instances
        if instance.id == event.gpu_instance
        for each in instance.slices
        if event.compute_instance in (None, each.id)
    }
    return slices or {gpu.uuid: f"GPU {gpu.index}"}
