"""The check for nodes that have held the disruption budget for a long time."""

from collections.abc import Iterator

from gpuyard.diagnose.cluster_view import ClusterView
from gpuyard.diagnose.doctor.findings import Finding
from gpuyard.drain.cordon import holds_of
from gpuyard.planner.disruption import STUCK_SECONDS, stuck_reasons, uses_budget


def examine(view: ClusterView) -> Iterator[Finding]:
    """Yields a finding for each stuck reason, also on nodes that are down."""
    for node in view.nodes:
        holds = holds_of(node.node)
        for reason in stuck_reasons(holds, view.now) if uses_budget(holds) else ():
            yield Finding(
                "DisruptionStuck",
                f"The node has held the disruption budget for {reason} for over "
                f"{STUCK_SECONDS // 60} minutes, so other nodes may be waiting.",
                "See the node's Event DisruptionStuck for what it waits for.",
                (node.name,),
            )
