"""How one of the agent's loops is told to look again."""

import asyncio
import contextlib


class Trigger:
    """Call it to wake the loop. Calls made while it is busy count as one, and none is lost."""

    def __init__(self) -> None:
        self._called = asyncio.Event()

    def __call__(self, *_: object) -> None:
        self._called.set()

    async def wait(self, seconds: float | None = None) -> bool:
        """Return True when called, or False after `seconds`."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._called.wait()
        called = self._called.is_set()
        self._called.clear()
        return called
