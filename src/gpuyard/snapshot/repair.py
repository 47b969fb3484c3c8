"""Turns API objects into the repair planner's input, for the controller and the commands alike."""

from collections.abc import Iterable, Sequence

from gpuyard.api.gpunode import READY
from gpuyard.api.meta import find
from gpuyard.kube.objects import GpuNode, Node, Pod
from gpuyard.model.policy import Policy
from gpuyard.model.quantity import amounts
from gpuyard.model.resources import foreign_resources, gpu_requests
from gpuyard.planner.fault_alarm import FaultyGpu, failed_together, faulty_gpus
from gpuyard.planner.repair import Holder, RepairInput
from gpuyard.snapshot.draining import do_not_disrupt_annotation, pods_to_drain, reboot_veto
from gpuyard.snapshot.own_pods import AGENT_NOT_RUNNING
from gpuyard.snapshot.pods import seconds_of


def fault_alarm(gpu_nodes: Iterable[GpuNode]) -> list[FaultyGpu]:
    """The GPUs that have failed together. Repair is paused if there are any."""
    gpu_nodes = list(gpu_nodes)
    faulty = [gpu for n in gpu_nodes for gpu in faulty_gpus(n.metadata.name, n.spec, n.status)]
    return failed_together(faulty, sum(len(each.status.gpus) for each in gpu_nodes))


def concerns_repair(gpu_node: GpuNode) -> bool:
    """Whether there may be anything to plan. This is much cheaper than `repair_input`."""
    gpus = gpu_node.status.gpus
    return bool(gpu_node.spec.repairs) or any(gpu.fault or gpu.active_faults for gpu in gpus)


def repair_input(
    node: Node, gpu_node: GpuNode, pods: Iterable[Pod], policy: Policy, now: float, *, paused: bool
) -> RepairInput:
    """Describes one node. Those of `pods` that are not bound to the node are ignored."""
    name = node.metadata.name
    pods = [pod for pod in pods if pod.spec.node_name == name and pod.consumes_resources]
    return RepairInput(
        spec=gpu_node.spec,
        status=gpu_node.status,
        policy=policy.spec,
        now=now,
        pods={pod.key: _holder(pod, now) for pod in _gpu_pods(node, gpu_node, pods)},
        policy_invalid=bool(policy.error),
        paused=paused,
        unavailable=_why_unavailable(node, gpu_node),
        drain_veto=repair_reboot_veto(node, gpu_node, now, pods),
    )


def repair_reboot_veto(node: Node, gpu_node: GpuNode, now: float, pods: Sequence[Pod]) -> str:
    """Why the node must not be drained for a repair now, or "".

    The agent does not reboot under a GPU pod, so a drain that leaves one would be in vain.
    """
    for pod in _gpu_pods(node, gpu_node, pods):
        if not (pods_to_drain([pod]) or pod.metadata.deletion_timestamp):
            return f"Pod {pod.key} uses a GPU, and a drain does not evict it."
    return reboot_veto(node, pods, now)


def _gpu_pods(node: Node, gpu_node: GpuNode, pods: Iterable[Pod]) -> list[Pod]:
    foreign = foreign_resources(amounts(node.status.allocatable), gpu_node.status.resources)
    return [pod for pod in pods if pod.consumes_resources and gpu_requests(pod.requests(), foreign)]


def _holder(pod: Pod, now: float) -> Holder:
    protection = ""
    if annotation := do_not_disrupt_annotation(pod, now):
        protection = f"has the annotation {annotation}"
    # A static pod's owner is its Node, and an eviction would remove only its mirror.
    elif all(owner.kind == "Node" for owner in pod.metadata.owner_references):
        protection = "has no controller to replace it"
    return Holder(
        started=seconds_of(pod.status.start_time) if pod.status.start_time else None,
        terminating=bool(pod.metadata.deletion_timestamp),
        protection=protection,
    )


def _why_unavailable(node: Node, gpu_node: GpuNode) -> str:
    ready = find(gpu_node.status.conditions, READY)
    if not node.status.ready:
        return "The node is not Ready."
    if ready and ready.reason == AGENT_NOT_RUNNING:
        return "The node's agent is not running."
    if gpu_node.spec.wants_driver_released:
        return "The node is in maintenance, or its driver is being replaced."
    return ""
