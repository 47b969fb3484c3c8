"""Notices a pod that does not come to the devices made for it, and holds back further cuts.

The scheduler has rules that the planner lacks, such as pod anti-affinity and volumes' zones. What
is kept here only slows things down, so a restart that loses it costs one more try.
"""

from collections.abc import Iterable
from dataclasses import dataclass

# The scheduler's own back-off for a pod is at most 10 s.
OFFERED_SECONDS = 15
# For the agent to make the devices, which may take a reset.
MAKING_SECONDS = 120

_FIRST_DELAY = 30
_LONGEST_DELAY = 900


@dataclass
class Nomination:
    """Of one pod. Times are in seconds, on any one clock."""

    count: int = 0
    _node: str = ""
    _offered: bool = False
    _deadline: float = 0
    _refused: frozenset[str] = frozenset()
    _rest_until: float = 0
    _forget_at: float = 0

    def resting(self, now: float) -> bool:
        return now < self._rest_until

    def refused(self, now: float) -> frozenset[str]:
        """The nodes to stay away from. They get another chance when no others are left to try."""
        return self._refused if now < self._forget_at else frozenset()

    def overdue(self, node: str, offered: bool, now: float) -> bool:
        """Notes where the pod is expected, if anywhere, and whether the scheduler can see it."""
        if (node, offered) != (self._node, self._offered):
            self._node, self._offered = node, offered
            self._deadline = now + (OFFERED_SECONDS if offered else MAKING_SECONDS)
        return bool(node) and now >= self._deadline

    def give_up(self, nodes: Iterable[str], now: float) -> None:
        """The second place is tried at once, and each later one after a longer rest."""
        delay = min(_FIRST_DELAY * 2 ** min(self.count, 10), _LONGEST_DELAY)
        self._refused = self.refused(now) | {self._node, *nodes}
        self._rest_until, self._forget_at = now + delay - _FIRST_DELAY, now + 4 * delay
        self._node = ""
        self.count += 1
