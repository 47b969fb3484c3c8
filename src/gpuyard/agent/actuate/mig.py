"""Applies MIG changes to the cards, and reports what is in their way."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from gpuyard.agent.desired import MigChange
from gpuyard.agent.observe.discovery import Discovery
from gpuyard.agent.observed import MigFailure, MigProgress
from gpuyard.errors import GpuyardError
from gpuyard.host import reslice
from gpuyard.host.nvml.client import Nvml, NvmlError
from gpuyard.host.root import Root
from gpuyard.runtime.backoff import Backoff
from gpuyard.runtime.clock import Clock
from gpuyard.runtime.trigger import Trigger

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
# No card's health is polled during a batch of changes, so no change joins a batch this old.
_BATCH_SECONDS = 5.0
_FAILED_BACKOFF = Backoff(1.0, 30.0)
_BLOCKED_BACKOFF = Backoff(1.0, 8.0)


@dataclass
class _Job:
    """The work of bringing one card to one MIG config."""

    change: MigChange
    progress: MigProgress
    # Whether the card or its processes have changed since `change` was planned.
    outdated: bool = False
    retry_at: float = 0.0
    retry_delay: float = 0.0

    @property
    def may_start(self) -> bool:
        return self.change.may_start and not self.outdated


class MigManager:
    """Carries out the MIG changes that the reconcile has planned, with a backoff for each card."""

    def __init__(
        self,
        root: Root,
        nvml: Nvml,
        discovery: Discovery,
        clock: Clock,
        on_change: Callable[[], None],
    ) -> None:
        self._root = root
        self._nvml = nvml
        self._discovery = discovery
        self._clock = clock
        self._on_change = on_change
        self._jobs: dict[str, _Job] = {}
        self._wake = Trigger()

    def observe(self) -> dict[str, MigProgress]:
        return {address: job.progress for address, job in self._jobs.items()}

    def set_desired(self, changes: Mapping[str, MigChange]) -> None:
        """Replaces the planned changes, by PCI address. A running change is not interrupted."""
        jobs = {}
        for address, change in changes.items():
            job = self._jobs.get(address)
            if not job or job.progress.config != change.config:
                job = _Job(
                    change, MigProgress(change.config, job.progress.processes if job else {})
                )
            job.change, job.outdated = change, False
            jobs[address] = job
        self._jobs = jobs
        self._wake()

    async def run(self) -> None:
        while True:
            await self._wake.wait(_POLL_SECONDS if self._jobs else None)
            checked = {at: job for at, job in list(self._jobs.items()) if await self._check(job)}
            # A reconcile may have come in between. Once they are running, none changes these jobs.
            ready = [j for at, j in checked.items() if j.may_start and self._jobs.get(at) is j]
            if not ready:
                continue
            for job in ready:
                job.progress = replace(job.progress, running=job.change)
            async with self._discovery.paused():
                deadline = self._clock.monotonic() + _BATCH_SECONDS
                for job in ready:
                    await self._apply(job)
                    if self._clock.monotonic() > deadline:
                        break  # The other jobs follow after a scan.
            for job in ready:
                job.progress, job.outdated = replace(job.progress, running=None), True
            self._on_change()

    async def _check(self, job: _Job) -> bool:
        """Looks for what is in the change's way. Returns whether it has steps to take now."""
        card = job.change.card
        if card.problem or self._clock.monotonic() < job.retry_at:
            return False
        try:
            processes = await reslice.users(self._nvml, card)
            if not job.may_start:
                # Processes on the card are waited for, and are no reason to call the change off.
                steps = () if any(processes.values()) else job.change.plan.steps
                await reslice.check(self._root, self._nvml, card, steps)
        except NvmlError as error:
            message = f"NVML cannot list the processes of GPU {card.pci.address}: {error}."
            self._back_off(job, MigFailure("failed", message))
            return False
        except GpuyardError as error:
            job.progress = replace(job.progress, cannot_start=True)
            self._back_off(job, _failure(error))
            return False
        if job.progress.cannot_start:
            job.progress = replace(job.progress, cannot_start=False, failure=None)
            self._on_change()
        processes = {uuid: pids for uuid, pids in processes.items() if pids}
        if processes != job.progress.processes:
            job.progress, job.outdated = replace(job.progress, processes=processes), True
            self._on_change()
        return bool(job.change.plan.steps)

    async def _apply(self, job: _Job) -> None:
        card, steps = job.change.card, job.change.plan.steps
        log.info("Partitioning %s: %s", card.pci.address, ", ".join(map(str, steps)))
        try:
            with self._discovery.changing(card.pci.address):
                await reslice.apply(self._root, self._nvml, card, steps)
        except GpuyardError as error:
            self._back_off(job, _failure(error))
        else:
            job.progress, job.retry_delay = replace(job.progress, failure=None), 0

    def _back_off(self, job: _Job, failure: MigFailure) -> None:
        if failure != job.progress.failure:
            log.warning("%s: %s", job.change.card.pci.address, failure.message)
        backoff = _BLOCKED_BACKOFF if failure.kind == "blocked" else _FAILED_BACKOFF
        job.retry_delay = backoff.after(job.retry_delay)
        job.retry_at = self._clock.monotonic() + job.retry_delay
        job.progress = replace(job.progress, failure=failure)
        self._on_change()


def _failure(error: GpuyardError) -> MigFailure:
    if isinstance(error, reslice.NeedsReboot):
        # Without the error's advice: the layout's status says what the policy allows.
        return MigFailure("needs-reboot", error.message)
    return MigFailure("blocked" if isinstance(error, reslice.Blocked) else "failed", str(error))
