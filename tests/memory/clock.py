"""Virtual time for an asyncio event loop."""

import asyncio
import concurrent.futures
import math
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

from gpuyard.runtime.clock import Clock

_POLL_SECONDS = 0.002
_SPINS_PER_TICK = 10_000


class VirtualClock(Clock):
    """A clock that jumps to the running loop's next timer whenever nothing else can happen.

    Use it as a context manager inside the loop. Time stands still while a socket or pipe has data,
    an executor job is unfinished, or a child process of the loop is computing. Work that is still
    unfinished after `patience` real seconds counts as hung, and time moves on without it.
    """

    def __init__(self, patience=20):
        self.patience = patience
        self._loop = asyncio.get_running_loop()
        self._start = self._now = float(math.ceil(self._loop.time()))
        self._epoch = float(int(time.time()))
        self._jobs = set()
        self._children = []
        self._sleepers = set()
        self._pauses = 0
        self._spins = 0
        self._busy_since = None
        self._undo = ExitStack()

    def __enter__(self):
        loop = self._loop
        self._real_select = loop._selector.select
        self._real_run_in_executor = loop.run_in_executor
        self._real_subprocess_exec = loop.subprocess_exec
        for owner, name, value in (
            (loop, "time", self.monotonic),
            (loop, "run_in_executor", self._run_in_executor),
            (loop, "subprocess_exec", self._subprocess_exec),
            (loop, "_clock_resolution", 1e-7),  # Coarser than a float's rounding at any uptime.
            (loop._selector, "select", self._select),
        ):
            self._undo.enter_context(patch.object(owner, name, value))
        return self

    def __exit__(self, *exc_info):
        self._undo.close()
        for sleeper in list(self._sleepers):
            sleeper.cancel()

    def time(self):
        return self._epoch + self.elapsed

    def monotonic(self):
        return self._now

    @property
    def elapsed(self):
        """Virtual seconds since the clock was made."""
        return self._now - self._start

    def step_wall_time(self, seconds):
        """Moves the wall time alone, either way, as an NTP correction does."""
        self._epoch += seconds

    @contextmanager
    def paused(self):
        """Stops time for a block that waits on a thread or process which the loop did not start."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    def sleep_in_thread(self, seconds):
        """Blocks an executor job for virtual seconds. Raises CancelledError if the test ends."""
        sleeper = concurrent.futures.Future()

        def wake():
            self._sleepers.discard(sleeper)
            if not sleeper.done():
                sleeper.set_result(None)

        def begin():
            self._sleepers.add(sleeper)
            self._loop.call_later(seconds, wake)
            if self._loop.time != self.monotonic:
                sleeper.cancel()

        self._loop.call_soon_threadsafe(begin)
        sleeper.result()

    def _run_in_executor(self, executor, function, *args):
        # Cancelling a job does not stop its thread, so the thread itself reports the end.
        job = _Job()

        def run():
            job.started.set()
            try:
                return function(*args)
            finally:
                with suppress(RuntimeError):  # The loop has closed.
                    self._loop.call_soon_threadsafe(returned)

        def returned():
            job.returned = True
            forget()

        def forget(_=None):
            if future.done() and (job.returned or not job.started.is_set()):
                self._jobs.discard(job)
                self._busy_since = None

        future = self._real_run_in_executor(executor, run)
        future.add_done_callback(forget)
        self._jobs.add(job)
        return future

    async def _subprocess_exec(self, *args, **kwargs):
        transport, protocol = await self._real_subprocess_exec(*args, **kwargs)
        self._children.append(transport)
        return transport, protocol

    def _select(self, timeout):
        if timeout == 0:
            # Code that spins until a deadline has strictly passed would otherwise never end.
            self._spins += 1
            if not self._spins % _SPINS_PER_TICK:
                self._now += 1e-6
            return self._real_select(0)
        # Asked first, because a child that answers and then sleeps must be found with its answer.
        busy = self._busy()
        ready = self._real_select(_POLL_SECONDS if busy or timeout is None else 0)
        if not (ready or busy or timeout is None):
            self._now += timeout
            self._spins = 0
        return ready

    def _busy(self):
        self._children = [each for each in self._children if each.get_returncode() is None]
        working = len(self._jobs) > len(self._sleepers)
        if not (working or any(_computing(each.get_pid()) for each in self._children)):
            self._busy_since = None
            return bool(self._pauses)
        self._busy_since = self._busy_since or time.monotonic()
        waited = time.monotonic() - self._busy_since
        # Jobs that have not started by now are queued behind sleeping ones.
        if self._sleepers and not self._children and waited > 0.2:
            working = sum(job.started.is_set() for job in self._jobs) > len(self._sleepers)
            if not working:
                return bool(self._pauses)
        return bool(self._pauses) or waited < self.patience


class _Job:
    """One call in an executor."""

    def __init__(self):
        self.started = threading.Event()
        self.returned = False


def _computing(pid):
    """Whether a child has a thread that is not asleep, or an exit that the loop has yet to see."""
    try:
        stats = [each.read_text() for each in Path(f"/proc/{pid}/task").glob("*/stat")]
    except OSError:
        return True
    return not stats or any(each.rpartition(") ")[2][0] not in "ST" for each in stats)
