"""Measures how long the agent's own steps take, for its metrics."""

import contextlib
import time
from collections.abc import Iterator


class Timings:
    """For each step, `totals` has how often it ran and how many seconds that took in all."""

    def __init__(self) -> None:
        self.totals: dict[str, tuple[int, float]] = {}

    @contextlib.contextmanager
    def measure(self, step: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        count, seconds = self.totals.get(step, (0, 0.0))
        self.totals[step] = count + 1, seconds + time.perf_counter() - began
