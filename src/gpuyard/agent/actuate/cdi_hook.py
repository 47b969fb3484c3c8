"""Keeps the CDI hook installed on the node."""

import asyncio
import logging
from collections.abc import Callable

import msgspec

from gpuyard.agent.desired import InstalledHook
from gpuyard.host.child import python_module, run_with_deadline
from gpuyard.host.root import Root

log = logging.getLogger(__name__)

_INSTALL_SECONDS = 60
_CHECK_SECONDS = 10
_RETRY_SECONDS = 600


class CdiHookInstaller:
    """Installs the hook once it is requested, and again whenever its directory has gone.

    `outcome` is None until the first attempt has ended. `on_change` is called after each attempt.
    """

    def __init__(self, root: Root, on_change: Callable[[], None]) -> None:
        self.outcome: InstalledHook | None = None
        self._root = root
        self._on_change = on_change
        self._requested = asyncio.Event()

    def request(self) -> None:
        self._requested.set()

    @property
    def requested(self) -> bool:
        return self._requested.is_set()

    async def run(self) -> None:
        await self._requested.wait()
        while True:
            outcome = self.outcome = await self._install()
            self._on_change()
            if outcome.failure:
                log.warning("Containers start without the CDI hook: %s", outcome.failure)
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            await asyncio.sleep(_CHECK_SECONDS)
            while self._root.locate(outcome.directory).is_dir():
                await asyncio.sleep(_CHECK_SECONDS)

    async def _install(self) -> InstalledHook:
        """Installs the hook from a child process, so that the agent's own memory does not grow."""
        command = [*python_module("gpuyard.host.hook_install"), str(self._root.path)]
        try:
            finished = await run_with_deadline(command, _INSTALL_SECONDS)
        except OSError as error:
            return InstalledHook(failure=str(error) or "installing it took too long")
        if finished.status:
            return InstalledHook(failure=finished.error_summary)
        return msgspec.json.decode(finished.output, type=InstalledHook)
