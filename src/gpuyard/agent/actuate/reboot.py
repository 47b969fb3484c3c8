"""Reboots the node, once the reconcile has decided to and the checkpoint is safely on disk."""

import asyncio
import logging
import secrets
from collections.abc import Callable

from msgspec.structs import replace

from gpuyard.agent.desired import RebootPlan
from gpuyard.agent.observed import RebootState
from gpuyard.api.names import READ_ONLY
from gpuyard.host.child import run_with_deadline
from gpuyard.host.reslice import is_read_only
from gpuyard.host.root import Root
from gpuyard.runtime.trigger import Trigger

log = logging.getLogger(__name__)

_COMMAND_SECONDS = 30
# Each attempt drains the node, so one that was called off is not repeated soon.
_RETRY_SECONDS = 600


class Rebooter:
    """Runs the node's /sbin/reboot, and makes the IDs under which the agent asks for a reboot."""

    def __init__(self, root: Root, on_change: Callable[[], None]) -> None:
        self._root = root
        self._on_change = on_change
        self._state = RebootState(request_id=_new_request_id())
        self._requesting = False
        self._wake = Trigger()

    def observe(self) -> RebootState:
        return self._state

    def set_desired(self, plan: RebootPlan, checkpoint_error: str) -> None:
        """Starts a reboot that is due, unless saving the checkpoint that records it has failed.

        Without that record, a reboot that does not help would be repeated at every boot.
        """
        if self._requesting and not plan.request:
            # An approval of the old request must not count for the next one.
            self._state = replace(self._state, request_id=_new_request_id())
        self._requesting = bool(plan.request)
        if plan.start:
            self._state = replace(self._state, for_repair=plan.for_repair)
            refusal = f"it could not record the reboot on the node. {checkpoint_error}"
            self._update(started=not checkpoint_error, refusal=refusal if checkpoint_error else "")
            self._wake()

    async def run(self) -> None:
        while True:
            await self._wake.wait()
            if refusal := self._state.refusal or await self._reboot():
                log.warning("The agent does not reboot the node, because %s", refusal)
                self._update(started=False, refusal=refusal)
                await asyncio.sleep(_RETRY_SECONDS)
                self._update(started=False, refusal="")

    async def _reboot(self) -> str:
        """Returns why the node is not going down, as the end of a sentence, or an empty string."""
        if is_read_only(self._root):
            return f"the file {READ_ONLY} forbids it."
        purpose = "repair a GPU" if self._state.for_repair else "change the MIG mode"
        log.warning("Rebooting the node to %s", purpose)
        command = ["chroot", str(self._root.path), "/sbin/reboot"]
        try:
            finished = await run_with_deadline(command, _COMMAND_SECONDS)
        except OSError as error:
            return f"/sbin/reboot failed: {str(error) or 'it did not finish'}."
        return f"/sbin/reboot failed: {finished.error_summary}." if finished.status else ""

    def _update(self, *, started: bool, refusal: str) -> None:
        self._state = replace(self._state, started=started, refusal=refusal)
        self._on_change()


def _new_request_id() -> str:
    return secrets.token_hex(6)
