"""Tests whether a GPU or slice has recovered from its fault."""

import asyncio
from collections.abc import Callable, Mapping

from gpuyard.agent.actuate.validation import CudaChecker
from gpuyard.agent.desired import Retest
from gpuyard.agent.observe.xids import XidMonitor
from gpuyard.agent.observed import RetestOutcome
from gpuyard.host.cuda.check import FAILED
from gpuyard.model.hardware import Hardware, Problem
from gpuyard.model.physical_devices import all_physical_devices
from gpuyard.runtime.backoff import Backoff
from gpuyard.runtime.trigger import Trigger

_BACKOFF = Backoff(3.0, 300.0)


class Retester:
    """Repeats the CUDA check on each requested device until the device passes while it is idle."""

    def __init__(
        self, checker: CudaChecker, xids: XidMonitor, on_change: Callable[[], None]
    ) -> None:
        self._checker = checker
        self._xids = xids
        self._on_change = on_change
        self._requests: Mapping[str, Retest] = {}
        self._outcomes: dict[str, RetestOutcome] = {}
        self._wake = Trigger()

    def observe(self) -> dict[str, RetestOutcome]:
        """Returns the outcomes since the last `set_desired`, by UUID."""
        return dict(self._outcomes)

    def set_desired(self, requests: Mapping[str, Retest]) -> None:
        """Replaces the requests, by UUID. The reconcile has used the outcomes so far."""
        self._requests, self._outcomes = requests, {}
        self._wake()

    async def run(self) -> None:
        # A new fault or a reset starts the backoff again.
        running: dict[tuple[str, float, bool], asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                await self._wake.wait()
                requested = {
                    (u, r.fault.since, r.fault.was_reset) for u, r in self._requests.items()
                }
                for key in [k for k, task in running.items() if k not in requested or task.done()]:
                    running.pop(key).cancel()
                for key in requested - running.keys():
                    running[key] = tasks.create_task(self._retest(key[0]))

    async def _retest(self, uuid: str) -> None:
        """A partitioned card passes when all its slices pass, at a moment when all are idle."""
        delay = _BACKOFF.initial
        while True:
            await asyncio.sleep(delay)
            if not (request := self._requests.get(uuid)):
                return
            units = [unit.uuid for unit in all_physical_devices(Hardware(cards=(request.card,)))]
            units = [uuid] if uuid in units else units
            if {uuid, *units} & (self._checker.held_uuids() or set()):
                continue
            xids_before = self._xids.counts.total()
            results = [await self._checker.check_if_idle(request.card, each) for each in units]
            passed = all(each in ("Passed", "Simulated") for each in results)
            if passed and xids_before == self._xids.counts.total():
                self._report(uuid, RetestOutcome(request.fault, passed=True))
                return
            if any(isinstance(each, Problem) and each.reason == FAILED for each in results):
                self._report(uuid, RetestOutcome(request.fault, passed=False))
            if any(isinstance(each, Problem) for each in results):
                delay = _BACKOFF.after(delay)

    def _report(self, uuid: str, outcome: RetestOutcome) -> None:
        self._outcomes[uuid] = outcome
        self._on_change()
