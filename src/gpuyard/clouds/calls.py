"""Runs the blocking calls of a cloud SDK, and keeps their writes within the leader's term.

A late write is dangerous: it can lower a size that the next leader has raised, and the cloud then
chooses which machine to delete. Cancelling a task does not stop its thread. So a provider sends
each write only once, with the timeouts below, and calls `begin_write` just before it does.
"""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import TypeVar

from gpuyard.clouds.provider import Cause, CloudError
from gpuyard.runtime.leadership import lease_seconds_left

T = TypeVar("T")

# A leader that renews its Lease on time has 12 to 15 seconds left. These must add up to less.
WRITE_CONNECT_SECONDS = 2
WRITE_READ_SECONDS = 7


@dataclass
class _Call:
    """What the task that awaits a call shares with the thread that runs it."""

    cancelled: bool = False
    # When the latest write times out, by time.monotonic(), as the SDK's sockets count it.
    write_deadline: float = 0


_current_call: ContextVar[_Call] = ContextVar("current_call")


class SdkThread:
    """The thread in which one pool's blocking SDK calls run, one after the other.

    A call that hangs therefore delays only its own pool, and never the planner, which runs in the
    event loop's default executor. Nor can a write overtake an earlier write of the same pool.
    """

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="cloud")

    async def run(self, work: Callable[[], T]) -> T:
        """Run `work` in the thread, and return its result.

        After a cancellation, `work` can start no further write. The cancellation completes only
        when a write that was already sent has ended, because the Lease may be released next.
        """
        call, context = _Call(), copy_context()
        context.run(_current_call.set, call)
        job = self._executor.submit(context.run, work)
        try:
            return await asyncio.wrap_future(job)
        except asyncio.CancelledError:
            call.cancelled = True
            if (seconds := call.write_deadline - time.monotonic()) > 0:
                with suppress(Exception):
                    await asyncio.wait_for(asyncio.wrap_future(job), seconds)
            raise


def begin_write() -> None:
    """Raise CloudError unless a write that is sent now would end before the Lease can expire.

    Also raises in the thread of a call that has been cancelled.
    """
    seconds = WRITE_CONNECT_SECONDS + WRITE_READ_SECONDS
    if lease_seconds_left.get()() < seconds:
        raise CloudError(
            Cause.BUSY,
            "A change was not sent to the cloud, because the controller is late in renewing its "
            "Lease and may soon not be the leader.",
            "If this goes on, check the controller's connection to the API server.",
        )
    call = _current_call.get(_Call())
    # The deadline is set before the check, so a cancellation either stops the write or awaits it.
    call.write_deadline = time.monotonic() + seconds
    if call.cancelled:
        raise CloudError(Cause.BUSY, "A change was not sent to the cloud: the call was cancelled.")
