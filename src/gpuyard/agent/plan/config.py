"""Decides which policy the node runs, and whether the agent may touch the GPUs at all."""

from gpuyard.agent.checkpoint import Checkpoint
from gpuyard.agent.observed import ClusterObjects, Observed
from gpuyard.agent.problem_source import with_source
from gpuyard.api import names
from gpuyard.api.gpunode import GpuNodeSpec
from gpuyard.model import problems
from gpuyard.model.devices import advertised_devices
from gpuyard.model.hardware import Hardware, Problem
from gpuyard.planner.node.desired import DesiredNodeConfig, desired_config


def current_spec(cluster: ClusterObjects | None, saved: Checkpoint) -> GpuNodeSpec:
    """Returns the GpuNode's spec, or the saved one until the API server has answered."""
    if not cluster:
        return saved.spec
    return cluster.gpu_node.spec if cluster.gpu_node else GpuNodeSpec()


def handover_reason(conflict: Problem | None, spec: GpuNodeSpec) -> Problem | None:
    """Returns why the agent must advertise nothing and keep NVML closed, if it must."""
    reason = conflict or (problems.RELEASED if spec.wants_driver_released else None)
    return with_source(reason, "handover") if reason else None


def with_handover(hardware: Hardware, conflict: Problem | None, spec: GpuNodeSpec) -> Hardware:
    """Gives every card the reason for a handover, if the latest scan is from before it."""
    reason = handover_reason(conflict, spec)
    if not reason or reason == hardware.problem:
        return hardware
    # Only a scan may report DriverReleased, once discovery has closed NVML: the controller
    # replaces the driver as soon as it sees that reason.
    return hardware.failed(reason if conflict else with_source(problems.RELEASING, "handover"))


def select_config(
    observed: Observed, saved: Checkpoint, spec: GpuNodeSpec, hardware: Hardware
) -> DesiredNodeConfig:
    """Returns the node's policy and layout. Without the API server, they are the saved ones."""
    cluster = observed.cluster
    if not cluster or cluster.node_labels is None:
        labels = {**saved.policy.spec.node_selector, names.LAYOUT_LABEL: saved.layout}
        return desired_config(hardware, [saved.policy], labels, spec.on_demand, saved.policy)
    # A policy may select on labels that this reconcile is the first to write.
    gpu_labels = advertised_devices(hardware).labels
    labels = {**cluster.node_labels, **observed.feature_labels, **gpu_labels}
    return desired_config(hardware, cluster.policies, labels, spec.on_demand, saved.policy)
