"""Takes the steps of GPU resets that the reconcile has planned and saved."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Mapping
from functools import partial

from msgspec.structs import replace

from gpuyard.agent.reset_state import ResetAction, StepProgress
from gpuyard.errors import GpuyardError
from gpuyard.host import reset, reslice
from gpuyard.host.nvml.client import Nvml, NvmlError
from gpuyard.host.root import Root
from gpuyard.runtime.clock import Clock
from gpuyard.runtime.trigger import Trigger

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
# How often a reconcile looks at the deadlines while a reset is under way.
_DEADLINE_POLL_SECONDS = 5.0
# A CUDA check or a monitoring tool can open the card for a moment, so a refusal is tried again.
_RETRY_SECONDS = 20.0


class Resetter:
    """Runs each card's current step in a task of its own, and reports the step's progress."""

    def __init__(self, root: Root, nvml: Nvml, clock: Clock, on_change: Callable[[], None]) -> None:
        self._root = root
        self._nvml = nvml
        self._clock = clock
        self._on_change = on_change
        self._actions: Mapping[str, ResetAction] = {}
        self._progress: dict[str, StepProgress] = {}
        self._under_way = False
        self._wake = Trigger()

    def observe(self) -> dict[str, StepProgress]:
        return dict(self._progress)

    def set_desired(
        self, actions: Mapping[str, ResetAction], under_way: bool, checkpoint_error: str
    ) -> None:
        """Replaces the steps, by GPU UUID. A step that could not be saved changes no card."""
        earlier, self._progress = self._progress, {}
        for uuid, action in actions.items():
            progress, record = earlier.get(uuid), action.record
            if not progress or (progress.request_id, progress.step) != (record.id, record.step):
                progress = StepProgress(record.id, record.step)
                if checkpoint_error and record.step in ("disable-persistence", "reset"):
                    message = f"The agent cannot record the reset. {checkpoint_error}"
                    progress = replace(progress, state="Refused", message=message)
                    self._on_change()
            self._progress[uuid] = progress
        self._actions, self._under_way = actions, under_way
        self._wake()

    async def run(self) -> None:
        running: dict[tuple[str, str, str], asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                if not await self._wake.wait(_DEADLINE_POLL_SECONDS if self._under_way else None):
                    self._on_change()
                due = {
                    (uuid, each.request_id, each.step)
                    for uuid, each in self._progress.items()
                    if each.state == "Running"
                }
                for key in [k for k, task in running.items() if k not in due or task.done()]:
                    running.pop(key).cancel()
                for key in due - running.keys():
                    running[key] = tasks.create_task(self._take(key[0], self._actions[key[0]]))

    async def _take(self, uuid: str, action: ResetAction) -> None:
        record = action.record
        progress = StepProgress(record.id, record.step, "Succeeded")
        log.info("Reset %s of %s: %s", record.id, uuid, record.step)
        try:
            if record.step == "wait":
                await self._wait_until_unused(uuid, action)
            elif record.step == "detach":
                mode = await self._smi(action).persistence_mode(uuid)
                progress = replace(progress, persistence_mode=mode)
            elif record.step == "disable-persistence":
                await self._smi(action).disable_persistence(uuid)
            elif record.step == "reset":
                await self._retry(partial(self._smi(action).reset, uuid), reset.InUse)
            else:
                await self._restore_persistence(uuid, action)
        except GpuyardError as error:
            log.warning("Reset %s of %s: %s", record.id, uuid, error)
            refused = isinstance(error, reset.Refused)
            progress = replace(
                progress, state="Refused" if refused else "Failed", message=str(error)
            )
        self._report(uuid, progress)

    def _smi(self, action: ResetAction) -> reset.NvidiaSmi:
        return reset.NvidiaSmi(self._root, action.driver_files, self._nvml.environment)

    async def _wait_until_unused(self, uuid: str, action: ResetAction) -> None:
        while holders := await self._holders(action):
            message = f"The GPU is held by {', '.join(holders)}."
            self._report(uuid, StepProgress(action.record.id, "wait", message=message))
            await asyncio.sleep(_POLL_SECONDS)

    async def _holders(self, action: ResetAction) -> list[str]:
        # Shielded, because a cancelled call ends the NVML child that all cards share.
        working = await asyncio.shield(self._working_processes(action))
        assert action.card.gpu
        return await reslice.describe_holders(self._root, action.card.gpu, working)

    async def _working_processes(self, action: ResetAction) -> list[int]:
        """A card that NVML cannot read is not asked. The search of /proc covers that card too."""
        if not action.card.problem:
            with contextlib.suppress(NvmlError):
                found = await reslice.users(self._nvml, action.card)
                return [pid for pids in found.values() for pid in pids]
        return []

    async def _restore_persistence(self, uuid: str, action: ResetAction) -> None:
        if action.record.interrupted:
            # The last agent's nvidia-smi may have outlived that agent.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(reset.RESET_SECONDS):
                    while await asyncio.to_thread(reset.is_being_reset, self._root, uuid):
                        await asyncio.sleep(_POLL_SECONDS)
        if action.record.restore_persistence:
            # The driver's files are looked up each time, because the driver may be restarting.
            await self._retry(
                lambda: self._smi(self._actions.get(uuid, action)).restore_persistence(uuid),
                GpuyardError,
            )

    async def _retry(self, call: Callable[[], Awaitable[None]], kind: type[GpuyardError]) -> None:
        deadline = self._clock.monotonic() + _RETRY_SECONDS
        while True:
            try:
                return await call()
            except kind:
                if self._clock.monotonic() >= deadline:
                    raise
            await asyncio.sleep(_POLL_SECONDS)

    def _report(self, uuid: str, progress: StepProgress) -> None:
        last = self._progress.get(uuid)
        if last and (last.request_id, last.step) == (progress.request_id, progress.step):
            self._progress[uuid] = progress
            if progress != last:
                self._on_change()
