"""The one reconcile loop: it alone queues, retries, logs and times."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable

from prometheus_client import Counter, Gauge, Histogram

from gpuyard.errors import GpuyardError, StaleReadError

log = logging.getLogger(__name__)

_SECONDS = Histogram("gpuyard_reconcile_seconds", "How long reconciling one key took.", ["loop"])
_ERRORS = Counter("gpuyard_reconcile_errors", "Reconciles that failed.", ["loop"])
_WAITING = Gauge("gpuyard_reconcile_waiting", "Keys that are due and not yet begun.", ["loop"])


def back_off(failures: int) -> float:
    """Seconds to wait: about a quarter after one failure, and doubling up to half a minute."""
    return min(0.25 * 2.0 ** min(failures - 1, 10), 30) * random.uniform(0.8, 1)


class WorkQueue:
    """Calls `reconcile` for each key that is added, and never twice at once for one key.

    A reconciler rereads the state behind its key. It returns None when done, returns the seconds
    after which to look again, or raises and is retried with back-off. `add` cuts any wait short.
    """

    def __init__(
        self, name: str, reconcile: Callable[[str], Awaitable[float | None]], workers: int = 4
    ) -> None:
        self._name = name
        self._reconcile = reconcile
        self._workers = workers
        self._queue: asyncio.Queue[str] = asyncio.Queue()
        self._due: set[str] = set()
        self._running: set[str] = set()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._failures: dict[str, int] = {}

    def add(self, key: str) -> None:
        """Calls made before the key's turn count as one. One made during it brings another."""
        if timer := self._timers.pop(key, None):
            timer.cancel()
        if key not in self._due and key not in self._running:
            self._queue.put_nowait(key)
        self._due.add(key)

    async def run(self) -> None:
        """Runs until cancelled."""
        _WAITING.labels(self._name).set_function(lambda: len(self._due))
        _ERRORS.labels(self._name).inc(0)
        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(self._workers):
                    tasks.create_task(self._work())
        finally:
            _WAITING.remove(self._name)
            for timer in self._timers.values():
                timer.cancel()

    async def _work(self) -> None:
        while True:
            key = await self._queue.get()
            self._due.remove(key)
            self._running.add(key)
            delay = await self._attempt(key)
            self._running.remove(key)
            if key in self._due:
                self._queue.put_nowait(key)
            elif delay is not None:
                self._timers[key] = asyncio.get_running_loop().call_later(delay, self.add, key)
            # Most passes await nothing, and a long queue of them must not hold up the Lease.
            await asyncio.sleep(0)

    async def _attempt(self, key: str) -> float | None:
        failures = self._failures.pop(key, 0) + 1
        try:
            with _SECONDS.labels(self._name).time():
                return await self._reconcile(key)
        except StaleReadError as error:
            # The first one only means that a cache was a moment behind.
            level = logging.DEBUG if failures == 1 else logging.WARNING
            log.log(level, "%s %s: %s", self._name, key, error)
        except GpuyardError as error:
            log.warning("%s %s: %s", self._name, key, error)
        except Exception:
            # A bug that one object brings out must not stop the work on all the others.
            log.exception("%s %s failed", self._name, key)
        _ERRORS.labels(self._name).inc()
        self._failures[key] = failures
        return back_off(failures)
