"""Waiting for a condition that sends no notification, by checking it repeatedly."""

import asyncio
import itertools
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from gpuyard.runtime.backoff import Backoff

T = TypeVar("T")

# Notices a quick result soon, and is light on whatever is asked during a long wait.
_DEFAULT_INTERVAL = Backoff(0.05, 2, factor=1.1)


async def poll_until(
    check: Callable[[], Awaitable[T]],
    *,
    timeout: float | None,
    interval: float | Backoff = _DEFAULT_INTERVAL,
) -> T | None:
    """The first true value that `check` returns, or None once `timeout` seconds have passed.

    `check` runs at once, then after each `interval`, and a last time at the deadline. Its
    exceptions pass through. The deadline never interrupts a check, so a check needs its own.
    """
    pauses = _pauses(asyncio.get_running_loop().time, timeout, interval)
    while not (result := await check()):
        if (pause := next(pauses, None)) is None:
            return None
        await asyncio.sleep(pause)
    return result


def poll_until_blocking(
    check: Callable[[], T], *, timeout: float | None, interval: float | Backoff = _DEFAULT_INTERVAL
) -> T | None:
    """`poll_until` for code that runs outside an event loop."""
    pauses = _pauses(time.monotonic, timeout, interval)
    while not (result := check()):
        if (pause := next(pauses, None)) is None:
            return None
        time.sleep(pause)
    return result


def _pauses(
    now: Callable[[], float], timeout: float | None, interval: float | Backoff
) -> Iterator[float]:
    """The pauses between checks, which end at a deadline counted from this call."""
    deadline = math.inf if timeout is None else now() + timeout
    backoff = interval if isinstance(interval, Backoff) else Backoff(interval, interval)
    pauses = (min(backoff.delay(checks), deadline - now()) for checks in itertools.count(1))
    return itertools.takewhile(lambda pause: pause > 0, pauses)
