import asyncio
import time
from datetime import UTC, datetime

from gpuyard.runtime.clock import SYSTEM_CLOCK, Clock


def test_the_system_clock_reads_the_real_time_outside_a_loop():
    assert time.monotonic() <= SYSTEM_CLOCK.monotonic() <= time.monotonic()
    assert time.time() <= SYSTEM_CLOCK.time() <= time.time()


async def test_monotonic_time_is_the_running_loops(monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(asyncio.get_running_loop(), "time", lambda: 42.0)
        assert SYSTEM_CLOCK.monotonic() == 42


def test_the_datetime_follows_an_overridden_wall_time():
    class Stopped(Clock):
        def time(self):
            return 86400.0

    assert Stopped().now() == datetime(1970, 1, 2, tzinfo=UTC)
