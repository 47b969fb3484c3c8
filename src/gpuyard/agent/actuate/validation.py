"""Runs the CUDA check on the GPUs and slices that have yet to pass it."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from gpuyard.agent.backend import DeviceBackend
from gpuyard.agent.desired import CheckRequest
from gpuyard.agent.observed import CheckOutcome
from gpuyard.host import reslice
from gpuyard.host.cuda.check import check
from gpuyard.host.nvml.client import Nvml, NvmlError
from gpuyard.host.scan import card_problem
from gpuyard.model.hardware import Card, Problem
from gpuyard.model.problems import VALIDATING
from gpuyard.runtime.backoff import Backoff
from gpuyard.runtime.clock import Clock
from gpuyard.runtime.trigger import Trigger

_POLL_SECONDS = 1.0
# A fabric that is starting is worth watching closely. A card that computes wrongly is not.
_TRANSIENT_BACKOFF = Backoff(1.0, 5.0)
_FAILED_BACKOFF = Backoff(5.0, 300.0)
# Each check takes some hundred MiB of the node's memory for its CUDA context.
_MAX_PARALLEL_CHECKS = 8


class CudaChecker:
    """Runs the CUDA check on a device, unless a pod or a process is using that device.

    A second CUDA context takes memory from a running job, and fails in exclusive mode.
    """

    def __init__(self, nvml: Nvml, backend: DeviceBackend) -> None:
        self._nvml = nvml
        self._backend = backend

    def held_uuids(self) -> set[str] | None:
        """Returns the GPUs and slices that pods hold, or None while that is unknown."""
        allocations = self._backend.allocations()
        return None if allocations is None else {each.uuid for each in allocations}

    async def check_if_idle(self, card: Card, uuid: str) -> str | Problem:
        """Returns Passed, Simulated, InUse, or what went wrong."""
        if (held := self.held_uuids()) is None:
            return VALIDATING
        if uuid in held:
            return "InUse"
        # Shielded, because a cancelled call ends the shared NVML child, and Xids are then missed.
        obstacle = await asyncio.shield(self._find_obstacle(card, uuid))
        return obstacle or await check(uuid, self._nvml.environment)

    async def _find_obstacle(self, card: Card, uuid: str) -> str | Problem | None:
        try:
            return "InUse" if (await reslice.users(self._nvml, card)).get(uuid) else None
        except NvmlError as error:
            return card_problem(card.pci.address, error)


@dataclass
class _PendingValidation:
    request: CheckRequest
    outcome: CheckOutcome | None = None
    # True from the start of a check until it fails. One that passes is not repeated.
    started: bool = False
    retry_at: float = 0.0
    retry_delay: float = 0.0


class Validator:
    """Runs the requested CUDA checks, and repeats each with a backoff until it passes."""

    def __init__(self, checker: CudaChecker, clock: Clock, on_change: Callable[[], None]) -> None:
        self._checker = checker
        self._clock = clock
        self._on_change = on_change
        self._pending: dict[str, _PendingValidation] = {}
        self._slots = asyncio.Semaphore(_MAX_PARALLEL_CHECKS)
        self._wake = Trigger()

    def observe(self) -> dict[str, CheckOutcome]:
        return {uuid: each.outcome for uuid, each in self._pending.items() if each.outcome}

    def set_desired(self, requests: Mapping[str, CheckRequest]) -> None:
        """Replaces the requests, by UUID. The outcome of a dropped request is forgotten."""
        earlier, self._pending = self._pending, {}
        for uuid, request in requests.items():
            pending = earlier.get(uuid)
            if not pending or pending.request.driver_version != request.driver_version:
                pending = _PendingValidation(request)
            pending.request = request
            self._pending[uuid] = pending
        self._wake()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as checks:
            while True:
                await self._wake.wait(_POLL_SECONDS if self._pending else None)
                if self._checker.held_uuids() is None:
                    continue
                for uuid, pending in self._pending.items():
                    if not pending.started and pending.retry_at <= self._clock.monotonic():
                        pending.started = True
                        checks.create_task(self._validate(uuid, pending))

    async def _validate(self, uuid: str, pending: _PendingValidation) -> None:
        async with self._slots:
            if self._pending.get(uuid) is not pending:
                return
            result = await self._checker.check_if_idle(pending.request.card, uuid)
        # If the card or the driver changed during the check, `pending` has been dropped, and
        # nothing reads this outcome.
        if result == "InUse":
            # Being used does not make up for a failed check.
            result = pending.request.previous_failure or result
        if isinstance(result, Problem):
            backoff = _TRANSIENT_BACKOFF if result.transient else _FAILED_BACKOFF
            pending.retry_delay = backoff.after(pending.retry_delay)
            pending.retry_at, pending.started = self._clock.monotonic() + pending.retry_delay, False
        pending.outcome = CheckOutcome(pending.request.driver_version, result)
        self._on_change()
