"""The source of the current time, which is passed in so that tests can run on virtual time."""

import asyncio
import time
from datetime import UTC, datetime


class Clock:
    """The system's clock. To wait, use `asyncio.sleep` or `asyncio.timeout`, which follow it."""

    def time(self) -> float:
        """Seconds since the Unix epoch, for times that are stored or shown. It can jump."""
        return time.time()

    def now(self) -> datetime:
        """The same moment as `time`, as a datetime in UTC."""
        return datetime.fromtimestamp(self.time(), UTC)

    def monotonic(self) -> float:
        """The event loop's time in seconds, for durations and deadlines within one process."""
        try:
            return asyncio.get_running_loop().time()
        except RuntimeError:  # Not on a loop's thread. asyncio's own loops read this clock too.
            return time.monotonic()


SYSTEM_CLOCK = Clock()
