"""Reboots the node for a MIG mode that cannot change otherwise, if the policy allows it."""

import logging
from collections.abc import Callable, Iterable

from gpuyard.agent.actuate.mig import MigChange
from gpuyard.agent.checkpoint import Checkpoint, CheckpointFile
from gpuyard.host import reslice
from gpuyard.host.child import run_briefly
from gpuyard.host.root import Root
from gpuyard.runtime.trigger import Trigger

log = logging.getLogger(__name__)

_SECONDS = 30


class Reboot:
    """While `wanted`, the node offers nothing. It goes down once the last device has left."""

    def __init__(
        self, root: Root, state: Checkpoint, file: CheckpointFile, on_change: Callable[[], None]
    ) -> None:
        self.wanted = False
        self._root = root
        self._state = state
        self._file = file
        self._on_change = on_change
        self._go = Trigger()
        self._started = False

    def review(self, jobs: Iterable[MigChange], allowed: bool, *, observed: bool) -> None:
        """`allowed` says that the policy has it so, and that no pod has any GPU of the node."""
        jobs = list(jobs)
        if observed and not jobs:
            self._state.rebooted_for_mig = False
        needed = any(isinstance(job.error, reslice.NeedsReboot) for job in jobs)
        in_use = any(job.users for job in jobs)
        # A reboot that did not help is not tried again.
        self.wanted = self._started or (
            needed
            and allowed
            and not in_use
            and not self._state.rebooted_for_mig
            and not self._file.error
        )

    def proceed(self) -> None:
        """Call when nothing is in service and the cluster knows."""
        if self.wanted and not self._started:
            self._state.rebooted_for_mig = True
            self._file.save(self._state, fsync=True)
            # Without that record, a reboot that does not help would be repeated at every boot.
            self._started = self._state.rebooted_for_mig = not self._file.error
            self._go() if self._started else self._on_change()

    async def run(self) -> None:
        while True:
            await self._go.wait()
            log.warning("Rebooting the node to change the MIG mode")
            try:
                finished = await run_briefly(
                    ["chroot", str(self._root.path), "/sbin/reboot"], _SECONDS
                )
                failure = finished.complaint if finished.status else ""
            except OSError as error:
                failure = str(error) or "it did not finish"
            if failure:
                log.warning("/sbin/reboot failed: %s", failure)
                self._started = False
                self._on_change()
