"""Tracks where a pending pod is expected, and backs off when the pod does not arrive there.

The scheduler has rules that the planner lacks, such as pod anti-affinity and the zones of volumes.
This state only prevents repeated attempts, so a restart that loses it costs one more attempt.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from gpuyard.runtime.backoff import Backoff

# How long the scheduler gets to bind a pod whose devices are advertised. The scheduler's own
# backoff for a pod is at most 10 s.
BIND_SECONDS = 15
# How long an agent gets to create the devices, which may take a GPU reset.
PARTITION_SECONDS = 120

_BACKOFF = Backoff(30, 900)


@dataclass
class Nomination:
    """The node where one pod is expected, and the nodes where that expectation has failed.

    Times are in seconds, on any one clock.
    """

    failures: int = 0
    _node: str = ""
    _advertised: bool = False
    _deadline: float = 0
    _rejected: frozenset[str] = frozenset()
    _backoff_until: float = 0
    _rejected_until: float = 0

    def backing_off(self, now: float) -> bool:
        return now < self._backoff_until

    def rejected_nodes(self, now: float) -> frozenset[str]:
        """The nodes to avoid. They are tried again once there has been no new failure for long."""
        return self._rejected if now < self._rejected_until else frozenset()

    def expect(self, node: str, advertised: bool, now: float) -> None:
        """Notes the pod's expected node, or "" for none, and whether its devices are advertised.

        The deadline starts again whenever either changes.
        """
        if (node, advertised) != (self._node, self._advertised):
            self._node, self._advertised = node, advertised
            self._deadline = now + (BIND_SECONDS if advertised else PARTITION_SECONDS)

    def expired(self, now: float) -> bool:
        """Whether the pod should have been bound to its expected node by now."""
        return bool(self._node) and now >= self._deadline

    def reject(self, other_nodes: Iterable[str], now: float) -> None:
        """Rejects the expected node and `other_nodes`.

        The second attempt follows at once, and each later attempt after a longer backoff.
        """
        self.failures += 1
        delay = _BACKOFF.delay(self.failures)
        self._rejected = self.rejected_nodes(now) | {self._node, *other_nodes}
        self._backoff_until, self._rejected_until = now + delay - _BACKOFF.initial, now + 4 * delay
        self._node = ""
