"""Holds each GPU and slice back until it has computed something.

Only what is not on offer is tried, so the check never competes with a pod for a device.
"""

import asyncio
import time
from collections.abc import Callable, Set

from msgspec import Struct

from gpuyard.agent.checkpoint import Checkpoint, ValidationResult
from gpuyard.agent.observe.allocations import AllocationTracker
from gpuyard.host import reslice
from gpuyard.host.cuda.check import FAILED, check
from gpuyard.host.nvml.client import Nvml, NvmlError
from gpuyard.host.scan import card_problem
from gpuyard.model.hardware import Card, Hardware, Problem
from gpuyard.model.physical_devices import physical_units
from gpuyard.model.problems import VALIDATING
from gpuyard.runtime.trigger import Trigger

# Seconds between tries, at first and at most. A fabric is worth watching closely; a card that
# computes wrongly is not.
_WAITING = (1.0, 5.0)
_FAILING = (5.0, 300.0)
# Each check takes some hundred MiB of the node's memory for its CUDA context.
_MOST_AT_ONCE = 8


class _PendingValidation(Struct):
    card: Card
    driver_version: str
    problem: Problem = VALIDATING
    running: bool = False
    due: float = 0.0
    pause: float = 0.0


class Validation:
    def __init__(
        self, nvml: Nvml, books: AllocationTracker, state: Checkpoint, on_change: Callable[[], None]
    ) -> None:
        self._nvml = nvml
        self._books = books
        self._state = state
        self._on_change = on_change
        self._trials: dict[str, _PendingValidation] = {}
        self._room = asyncio.Semaphore(_MOST_AT_ONCE)
        self._wake = Trigger()

    def review(self, hardware: Hardware, untouched: Set[str]) -> Hardware:
        """`hardware` with a problem on all that is not proven, whose check this arranges.

        What has any other problem loses its proof, and is checked again after it. The UUIDs in
        `untouched` will not be offered, and are not checked.
        """
        version = hardware.driver.version if hardware.driver else ""
        sound = {unit.uuid: unit.card for unit in physical_units(hardware) if unit.healthy}
        self._state.proofs = {
            uuid: proof
            for uuid, proof in self._state.proofs.items()
            if uuid in sound and proof.driver_version == version
        }
        failed = self._state.failed_checks
        self._trials = {
            uuid: self._trials.get(uuid)
            or _PendingValidation(card, version, failed.get(uuid, VALIDATING))
            for uuid, card in sound.items()
            if uuid not in self._state.proofs and uuid not in untouched
        }
        self._wake()
        return hardware.with_problems({uuid: trial.problem for uuid, trial in self._trials.items()})

    async def run(self) -> None:
        async with asyncio.TaskGroup() as checks:
            while True:
                await self._wake.wait(_WAITING[0] if self._trials else None)
                for uuid, trial in self._trials.items():
                    due = not trial.running and trial.due <= time.monotonic()
                    if due and self._books.holders is not None:
                        trial.running = True
                        checks.create_task(self._try(uuid, trial))

    async def _try(self, uuid: str, trial: _PendingValidation) -> None:
        async with self._room:
            if self._trials.get(uuid) is trial:
                outcome = await check_if_idle(self._nvml, self._books, trial.card, uuid)
                # The card or the driver may have changed under the check.
                if self._trials.get(uuid) is trial:
                    self._conclude(uuid, trial, outcome)

    def _conclude(self, uuid: str, trial: _PendingValidation, outcome: str | Problem) -> None:
        if outcome == "InUse":
            # Being used does not make up for a failed check.
            outcome = self._state.failed_checks.get(uuid, outcome)
        if isinstance(outcome, Problem):
            first, longest = _WAITING if outcome.transient else _FAILING
            trial.pause = min(max(2 * trial.pause, first), longest)
            trial.due, trial.problem, trial.running = time.monotonic() + trial.pause, outcome, False
            if outcome.reason == FAILED:
                self._state.failed_checks[uuid] = outcome
        else:
            self._state.failed_checks.pop(uuid, None)
            self._state.proofs[uuid] = ValidationResult(trial.driver_version, outcome)
        self._on_change()


async def check_if_idle(
    nvml: Nvml, books: AllocationTracker, card: Card, uuid: str
) -> str | Problem:
    """A second context takes memory from a running job, and fails in exclusive mode."""
    if books.holders is None:
        return VALIDATING
    try:
        held = any(each.uuid == uuid for each in books.workloads())
        if held or (await reslice.users(nvml, card)).get(uuid):
            return "InUse"
    except NvmlError as error:
        return card_problem(card.pci.address, error)
    return await check(uuid, nvml.environment)
