"""Exponential backoff: how long to wait before trying again."""

import random
from dataclasses import dataclass


@dataclass(frozen=True)
class Backoff:
    """Delays in seconds that start at `initial` and grow by `factor`, up to `maximum`.

    A Backoff keeps no state. The caller stores either a count of failures, for `delay`, or the
    previous delay, for `after`. `jitter` is the largest fraction that `delay` takes off at random.
    """

    initial: float
    maximum: float
    factor: float = 2
    jitter: float = 0

    def delay(self, failures: int) -> float:
        """The delay after this many failures in a row. The first failure gives `initial`."""
        try:
            seconds = min(self.initial * float(self.factor) ** max(failures - 1, 0), self.maximum)
        except OverflowError:
            seconds = self.maximum
        return seconds * (1 - self.jitter * random.random())

    def after(self, previous: float | None) -> float:
        """The delay that follows `previous`, without jitter. None or 0 gives `initial`.

        `previous` may come from another Backoff, as when a failure changes its kind.
        """
        return min(max((previous or 0) * self.factor, self.initial), self.maximum)
