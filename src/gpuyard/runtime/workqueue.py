"""The work queue, which calls a reconciler for each key, with retries, a deadline and metrics."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from prometheus_client import Counter, Gauge, Histogram

from gpuyard.errors import GpuyardError, StaleReadError
from gpuyard.runtime.backoff import Backoff
from gpuyard.runtime.clock import SYSTEM_CLOCK

log = logging.getLogger(__name__)

_SECONDS = Histogram("gpuyard_reconcile_seconds", "How long reconciling one key took.", ["loop"])
_ERRORS = Counter("gpuyard_reconcile_errors", "Reconciles that failed.", ["loop"])
_WAITING = Gauge("gpuyard_reconcile_waiting", "Keys that are due and not yet begun.", ["loop"])

RETRY_BACKOFF = Backoff(0.25, 30, jitter=0.2)

# A queue is stuck when a reconcile goes on for this long after it was cancelled at its deadline,
_CANCELLATION_SECONDS = 60
# or when this many reconciles of one key in a row have reached the deadline.
_MAX_TIMEOUTS = 3

_running_queues: set["WorkQueue"] = set()


def stuck_reconciles() -> str:
    """The liveness check: names the reconciles that only a restart can help, or returns ""."""
    stuck = sorted(f"{queue.name} {key}" for queue in _running_queues for key in queue.stuck_keys())
    return f"These reconciles are stuck: {', '.join(stuck)}." if stuck else ""


class WorkQueue:
    """Calls `reconcile` for each key that is added, and never twice at once for the same key.

    A reconciler reads the current state behind its key. It returns None when it is done, or the
    seconds after which to reconcile again. If it raises, or is cancelled because it took `deadline`
    seconds, it is retried with backoff. So a reconciler does not wait for a drain or a cloud
    operation to end: it returns a delay. `add` cuts any delay short.
    """

    def __init__(
        self,
        name: str,
        reconcile: Callable[[str], Awaitable[float | None]],
        workers: int = 4,
        *,
        deadline: float = 300,
    ) -> None:
        self.name = name
        self._reconcile = reconcile
        self._workers = workers
        self._deadline = deadline
        self._queue: asyncio.Queue[str] = asyncio.Queue()
        self._due: set[str] = set()
        self._running_since: dict[str, float] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._failures: dict[str, int] = {}
        self._timeouts: dict[str, int] = {}

    def add(self, key: str) -> None:
        """Queues a key once, however often it is added. A key that is running is queued again."""
        if timer := self._timers.pop(key, None):
            timer.cancel()
        if key not in self._due and key not in self._running_since:
            self._queue.put_nowait(key)
        self._due.add(key)

    def stuck_keys(self) -> set[str]:
        """The keys whose reconcile ignores its cancellation, or reaches the deadline every time."""
        overdue = SYSTEM_CLOCK.monotonic() - self._deadline - _CANCELLATION_SECONDS
        hung = {key for key, since in self._running_since.items() if since < overdue}
        return hung | {key for key, count in self._timeouts.items() if count >= _MAX_TIMEOUTS}

    async def run(self) -> None:
        """Runs the workers until cancelled."""
        _WAITING.labels(self.name).set_function(lambda: len(self._due))
        _ERRORS.labels(self.name).inc(0)
        _running_queues.add(self)
        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(self._workers):
                    tasks.create_task(self._work())
        finally:
            _running_queues.discard(self)
            _WAITING.remove(self.name)
            for timer in self._timers.values():
                timer.cancel()

    async def _work(self) -> None:
        while True:
            key = await self._queue.get()
            self._due.remove(key)
            self._running_since[key] = SYSTEM_CLOCK.monotonic()
            delay = await self._attempt(key)
            del self._running_since[key]
            if key in self._due:
                self._queue.put_nowait(key)
            elif delay is not None:
                self._timers[key] = asyncio.get_running_loop().call_later(delay, self.add, key)
            # Most reconciles await nothing, and a long queue must not delay the Lease's renewal.
            await asyncio.sleep(0)

    async def _attempt(self, key: str) -> float | None:
        """Reconciles a key once, and returns the delay before the next reconcile, if any."""
        failures = self._failures.pop(key, 0) + 1
        deadline = asyncio.timeout(self._deadline)
        try:
            with _SECONDS.labels(self.name).time():
                async with deadline:
                    return await self._reconcile(key)
        except StaleReadError as error:
            # A single conflict only means that a cache was a moment behind.
            level = logging.DEBUG if failures == 1 else logging.WARNING
            log.log(level, "%s %s: %s", self.name, key, error)
        except GpuyardError as error:
            log.warning("%s %s: %s", self.name, key, error)
        except Exception:
            # A bug that one object triggers must not stop the work on all the other objects.
            # After a timeout, the traceback shows where the reconcile was waiting.
            outcome = f"was cancelled after {self._deadline} s" if deadline.expired() else "failed"
            log.exception("%s %s %s", self.name, key, outcome)
        finally:
            timeouts = self._timeouts.pop(key, 0)
            if deadline.expired():
                self._timeouts[key] = timeouts + 1
            log.debug("Reconciled %s %s", self.name, key)
        _ERRORS.labels(self.name).inc()
        self._failures[key] = failures
        return RETRY_BACKOFF.delay(failures)
