"""Running background tasks in a test, and waiting for their effects on virtual time."""

import asyncio
from contextlib import asynccontextmanager

from gpuyard.runtime.backoff import Backoff
from gpuyard.runtime.polling import poll_until


@asynccontextmanager
async def running(*coroutines):
    """Runs the coroutines during the block. If one raises, the test fails with its exception."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(each) for each in coroutines]
            yield
            for task in tasks:
                task.cancel()
    except BaseExceptionGroup as errors:
        if len(errors.exceptions) > 1:
            raise
        raise errors.exceptions[0] from None


async def until(condition, timeout=3600):
    """The first true value of `condition()`. Fails after `timeout` seconds of the loop's time."""

    async def check():
        return condition()

    result = await poll_until(check, timeout=timeout, interval=Backoff(0.01, 1, factor=1.1))
    assert result, f"The condition did not hold within {timeout} s."
    return result


async def settle():
    """On virtual time, returns once every other task is waiting for a timer or an event."""
    await asyncio.sleep(0.001)
