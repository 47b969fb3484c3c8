"""The controller's metrics about agents and pending pods, which no agent could report."""

from collections.abc import Iterator

from prometheus_client import Metric

from gpuyard.controller.node.missing_agents import MissingAgentController
from gpuyard.controller.state.pending_pods import PendingPods
from gpuyard.runtime.collectors import gauge


def cluster_metrics(agents: MissingAgentController, pending: PendingPods) -> Iterator[Metric]:
    """Yields the metrics. A node's label is `Hostname`, as in the agents' own metrics."""
    yield gauge(
        "gpuyard_agent_running",
        "1 if the agent of a Ready GPU node runs, else 0.",
        (({"Hostname": node}, runs) for node, runs in agents.running_by_node().items()),
    )
    yield gauge(
        "gpuyard_pending_gpu_pods", "Pods that request GPUs and have no node.", [({}, len(pending))]
    )
