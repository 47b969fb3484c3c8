import pytest

from gpuyard.runtime.backoff import Backoff


def test_delays_grow_from_the_initial_one_to_the_maximum():
    assert [Backoff(1, 10).delay(failures) for failures in range(7)] == [1, 1, 2, 4, 8, 10, 10]
    assert [Backoff(2, 5, factor=1.5).delay(failures) for failures in (1, 2, 3, 4)] == [
        2,
        3,
        4.5,
        5,
    ]


def test_a_very_long_run_of_failures_stays_at_the_maximum():
    assert Backoff(0.25, 30).delay(10**9) == 30


def test_jitter_only_shortens_a_delay():
    delays = {Backoff(1, 10, jitter=0.2).delay(9) for _ in range(200)}
    assert len(delays) > 1
    assert 8 <= min(delays) <= max(delays) <= 10


@pytest.mark.parametrize(
    ("previous", "expected"), [(None, 3), (0, 3), (0.5, 3), (3, 6), (6, 10), (600, 10)]
)
def test_the_next_delay_is_within_bounds_whatever_came_before(previous, expected):
    assert Backoff(3, 10).after(previous) == expected
