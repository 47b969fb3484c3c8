"""A token bucket, which limits how often the controller does something on a node's request."""


class TokenBucket:
    """Allows `burst` actions at once, and then `per_second`. Times are seconds on any one clock."""

    def __init__(self, *, burst: int, per_second: float) -> None:
        self._burst = burst
        self._per_second = per_second
        self._tokens = float(burst)
        self._counted_at = -float("inf")

    def take(self, now: float) -> float:
        """Takes a token and returns 0, or returns the seconds until there is a token."""
        self._tokens = min(self._tokens + (now - self._counted_at) * self._per_second, self._burst)
        self._counted_at = now
        if self._tokens < 1:
            return (1 - self._tokens) / self._per_second
        self._tokens -= 1
        return 0
