"""Cuts the cards as the layout wants, around whatever is in use."""

import logging
import time
from collections.abc import Callable, Mapping, Set

from msgspec import Struct

from gpuyard.agent.observe.discovery import Discovery
from gpuyard.api.mig import MigConfig
from gpuyard.errors import GpuyardError
from gpuyard.host import reslice
from gpuyard.host.nvml.client import NvmlError
from gpuyard.host.scan import Scanner
from gpuyard.model.hardware import Card, Hardware
from gpuyard.planner.mig.changes import MigPlan, plan
from gpuyard.runtime.trigger import Trigger

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
# After a failure, at first and at most.
_RETRY_SECONDS = (1.0, 30.0)
_BLOCKED_SECONDS = (1.0, 8.0)


class MigChange(Struct):
    """A card that differs from the layout."""

    card: Card
    wanted: MigConfig
    plan: MigPlan
    # Process IDs by GPU or slice UUID. None until NVML has been asked.
    users: dict[str, list[int]] | None = None
    error: GpuyardError | None = None
    # Whether kubelet can no longer hand out anything that the next steps destroy.
    cleared: bool = False
    # Whether the change is known not to be able to begin, so that it is no reason to withdraw.
    refused: bool = False
    running: bool = False
    due: float = 0.0
    pause: float = 0.0


class MigManager:
    def __init__(
        self, scanner: Scanner, discovery: Discovery, on_change: Callable[[], None]
    ) -> None:
        self.jobs: dict[str, MigChange] = {}
        self._scanner = scanner
        self._discovery = discovery
        self._on_change = on_change
        self._wake = Trigger()

    def review(
        self,
        hardware: Hardware,
        wanted: Mapping[str, MigConfig],
        held: Set[str],
        in_service: Set[str],
    ) -> frozenset[str]:
        """Plan anew, and return the UUIDs of the GPUs and slices that are to go."""
        jobs = {address: job for address, job in self.jobs.items() if job.running}
        for card in hardware.cards:
            address = card.pci.address
            if address in jobs or address not in wanted or not card.gpu:
                continue
            job = self.jobs.get(address)
            busy = {*held, *((job and job.users) or ())}
            planned = plan(card.gpu, wanted[address], busy)
            if planned.done:
                continue
            if not job or job.wanted != wanted[address]:
                job = MigChange(card, wanted[address], planned, job.users if job else None)
            job.card, job.plan, job.cleared = card, planned, False
            jobs[address] = job
        self.jobs = jobs
        return frozenset(
            uuid
            for job in jobs.values()
            for uuid in job.plan.to_destroy
            if not (job.refused and uuid in in_service)
        )

    def proceed(self, in_service: Set[str]) -> None:
        """Let each job go on whose steps destroy nothing that is `in_service`."""
        for job in self.jobs.values():
            job.cleared = not (job.plan.to_destroy - job.plan.blocked_by) & in_service
        self._wake()

    def stop(self) -> None:
        """Begin nothing more."""
        self.jobs = {}

    async def run(self) -> None:
        while True:
            await self._wake.wait(_POLL_SECONDS if self.jobs else None)
            ready = [job for job in list(self.jobs.values()) if await self._is_ready(job)]
            # A pass may have come in between, and from here on none can change these jobs.
            ready = [j for j in ready if j.cleared and self.jobs.get(j.card.pci.address) is j]
            for job in ready:
                job.running = True
            if ready:
                async with self._discovery.paused():
                    for job in ready:
                        await self._apply(job)
                for job in ready:
                    job.running = job.cleared = False
                self._on_change()

    async def _is_ready(self, job: MigChange) -> bool:
        if job.card.problem or time.monotonic() < job.due:
            return False
        root, nvml = self._scanner.root, self._scanner.nvml
        try:
            users = await reslice.users(nvml, job.card)
            # A card that something computes on is waited for, and not given up on.
            if not job.cleared:
                await reslice.check(
                    root, nvml, job.card, () if any(users.values()) else job.plan.steps
                )
        except NvmlError as error:
            self._failed(job, GpuyardError(f"NVML cannot list its processes: {error}."))
            return False
        except GpuyardError as error:
            job.refused = True
            self._failed(job, error)
            return False
        if job.refused:
            job.refused, job.error = False, None
            self._on_change()
        users = {uuid: pids for uuid, pids in users.items() if pids}
        changed, job.users = users != (job.users or {}), users
        if changed:
            job.cleared = False
            self._on_change()
        return bool(job.plan.steps)

    async def _apply(self, job: MigChange) -> None:
        log.info("Cutting %s: %s", job.card.pci.address, ", ".join(map(str, job.plan.steps)))
        try:
            await reslice.apply(self._scanner.root, self._scanner.nvml, job.card, job.plan.steps)
        except GpuyardError as error:
            self._failed(job, error)
        else:
            job.error, job.pause = None, 0

    def _failed(self, job: MigChange, error: GpuyardError) -> None:
        if str(error) != str(job.error):
            log.warning("%s: %s", job.card.pci.address, error)
        first, longest = _BLOCKED_SECONDS if isinstance(error, reslice.Blocked) else _RETRY_SECONDS
        job.pause = min(max(2 * job.pause, first), longest)
        job.error, job.due = error, time.monotonic() + job.pause
        self._on_change()
