"""A wake-up signal for a task that repeats its work in a loop."""

import asyncio
import contextlib


class Trigger:
    """A callable that wakes a waiting task. Calls made while the task is busy wake it once."""

    def __init__(self) -> None:
        self._called = asyncio.Event()

    def __call__(self, *_: object) -> None:
        self._called.set()

    async def wait(self, seconds: float | None = None) -> bool:
        """Returns True once the trigger has been called, or False after `seconds`."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._called.wait()
        called = self._called.is_set()
        self._called.clear()
        return called
