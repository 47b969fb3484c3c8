import asyncio
import time

import pytest

from gpuyard.runtime.backoff import Backoff
from gpuyard.runtime.polling import poll_until, poll_until_blocking


@pytest.fixture(params=["async", "blocking"])
def poll(request, monkeypatch):
    """Polls for the given answers in turn. Returns the result, and the time of each check."""
    now = 0

    def sleep(seconds):
        nonlocal now
        now += seconds

    async def sleep_async(seconds):
        sleep(seconds)

    def run(answers, check_seconds=0, **options):
        answers, times = iter(answers), []

        def check():
            times.append(now)
            sleep(check_seconds)
            if isinstance(answer := next(answers, False), Exception):
                raise answer
            return answer

        async def check_async():
            return check()

        with monkeypatch.context() as patched:
            patched.setattr(time, "monotonic", lambda: now)
            patched.setattr(time, "sleep", sleep)
            patched.setattr(asyncio, "sleep", sleep_async)
            if request.param == "async":
                return asyncio.run(poll_until(check_async, **options)), times
            return poll_until_blocking(check, **options), times

    return run


def test_returns_the_first_true_value(poll):
    assert poll([None, [], "ready"], timeout=None, interval=2) == ("ready", [0, 2, 4])


def test_checks_a_last_time_at_the_deadline(poll):
    assert poll([], timeout=10, interval=Backoff(1, 4)) == (None, [0, 1, 3, 7, 10])


def test_a_slow_first_check_counts_against_the_timeout(poll):
    assert poll([], check_seconds=5, timeout=3) == (None, [0])


def test_checks_once_with_no_time_to_wait(poll):
    assert poll(["ready"], timeout=0) == ("ready", [0])


def test_an_error_ends_the_wait(poll):
    with pytest.raises(KeyError):
        poll([False, KeyError(), True], timeout=10)
