"""The controller's metrics for each GPU that is out of service.

Their labels are those of the agent's `gpuyard_gpu_healthy`, so that an alert can join the two.
"""

import logging
from collections.abc import Iterator

from prometheus_client import Metric

from gpuyard.api.gpunode import GpuStatus
from gpuyard.controller.state.informers import Informers
from gpuyard.kube.objects import GpuNode
from gpuyard.planner.repair import RepairPlan, needs_service, plan_repairs
from gpuyard.runtime.collectors import gauge
from gpuyard.snapshot.repair import concerns_repair, repair_input

log = logging.getLogger(__name__)


def gpu_metrics(cluster: Informers, *, paused: bool) -> Iterator[Metric]:
    """Yields the metrics, from the same plans that the repair controller follows."""
    gpu_nodes = list(cluster.gpu_nodes.values())
    plans = [
        (node, plan)
        for node in filter(concerns_repair, gpu_nodes)
        for plan in _plans(cluster, node, paused)
    ]
    yield gauge(
        "gpuyard_gpu_repair",
        "1 for each faulty GPU, with the step that its repair has reached.",
        ((_labels(node, plan.gpu) | {"step": plan.step}, 1) for node, plan in plans),
    )
    yield gauge(
        "gpuyard_gpu_needs_service",
        "1 for each GPU that stays out of service until a person acts, unless it is quarantined.",
        (
            (_labels(node, plan.gpu), 1)
            for node, plan in plans
            if needs_service(plan) and plan.gpu.uuid not in node.spec.quarantine
        ),
    )
    yield gauge(
        "gpuyard_gpu_quarantined",
        "1 for each GPU that `gpuyard gpu quarantine` has taken out of service.",
        (
            (_labels(node, gpu), 1)
            for node in gpu_nodes
            for uuid in node.spec.quarantine
            if (gpu := next((each for each in node.status.gpus if each.uuid == uuid), None))
        ),
    )


def _plans(cluster: Informers, gpu_node: GpuNode, paused: bool) -> list[RepairPlan]:
    name = gpu_node.metadata.name
    if not (node := cluster.nodes.get(name)):
        return []
    pods, policy, now = cluster.pods_on(name), cluster.policy_of(name).policy, cluster.clock.time()
    try:
        plans = plan_repairs(repair_input(node, gpu_node, pods, policy, now, paused=paused))
    except Exception:
        # One node's report must not fail the scrape, which would look like a dead controller.
        log.exception("Planning the repairs of node %s for the metrics failed", name)
        return []
    return [plan for plan in plans.values() if plan.step != "Recovered"]


def _labels(node: GpuNode, gpu: GpuStatus) -> dict[str, str]:
    address = gpu.address.upper().zfill(16)
    return {"Hostname": node.metadata.name, "pci_bus_id": address, "UUID": gpu.uuid}
