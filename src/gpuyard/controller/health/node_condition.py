"""Keeps the condition `GpuHealthy` on each GPU node, for tools such as MachineHealthCheck."""

from gpuyard.api.gpunode import EXCLUDED, QUARANTINED, GpuStatus
from gpuyard.api.meta import Condition, condition, find, timestamp
from gpuyard.api.repair import GPU_HEALTHY
from gpuyard.controller.state.informers import Informers
from gpuyard.kube import kinds
from gpuyard.kube.objects import GpuNode
from gpuyard.planner.repair import VALIDATION_FAILED, is_warning
from gpuyard.runtime.text import join_truncated
from gpuyard.runtime.workqueue import WorkQueue

# An agent that reports no `activeFaults` does not say which of its faults are warnings.
_WARNING_REASONS = ("ThermalSlowdown", "PowerBrake")


class NodeConditionController:
    """Writes the condition when it changes, by a server-side apply that leaves kubelet's alone."""

    def __init__(self, cluster: Informers) -> None:
        self._cluster = cluster
        self._queue = WorkQueue("gpu-conditions", self._reconcile)
        cluster.subscribe_by_node(self._queue.add, kinds.NODE, kinds.GPU_NODE)

    async def run(self) -> None:
        await self._queue.run()

    async def _reconcile(self, name: str) -> None:
        node, gpu_node = self._cluster.nodes.get(name), self._cluster.gpu_nodes.get(name)
        if not node:
            return
        old = find(node.status.conditions, GPU_HEALTHY)
        new = gpu_healthy(gpu_node) if gpu_node else None
        conditions = []
        if new:
            if old and (old.status, old.reason, old.message) == (
                new.status,
                new.reason,
                new.message,
            ):
                return
            now = timestamp(self._cluster.clock.time())
            since = old.last_transition_time if old and old.status == new.status else now
            fields = {"type": new.type, "status": new.status, "reason": new.reason}
            times = {"lastTransitionTime": since, "lastHeartbeatTime": now}
            conditions = [fields | times | {"message": new.message}]
        elif gpu_node or not old:
            # While the driver lists no GPU, as early in a boot, the last verdict stands.
            return
        manifest = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}}
        status = {"status": {"conditions": conditions}} if conditions else {}
        await self._cluster.client.apply(manifest | status, subresource="status")


def gpu_healthy(gpu_node: GpuNode) -> Condition | None:
    """The condition for a node, or None if its agent has not identified any GPU.

    Other tools delete a node whose condition is False. So a GPU that works, such as a hot one or
    one that a person has taken out of service, leaves the condition True.
    """
    gpus, quarantine = gpu_node.status.gpus, gpu_node.spec.quarantine
    if not any(gpu.uuid or gpu.fault for gpu in gpus):
        return None
    managed = [gpu for gpu in gpus if gpu.uuid not in quarantine and gpu.reason != EXCLUDED]
    if faulty := [gpu for gpu in managed if _is_faulty(gpu)]:
        return condition(GPU_HEALTHY, False, "GpuFault", _describe(faulty, len(gpus), "a fault"))
    if warned := [gpu for gpu in managed if gpu.fault]:
        return condition(GPU_HEALTHY, True, "GpuWarning", _describe(warned, len(gpus), "a warning"))
    if count := sum(gpu.uuid in quarantine for gpu in gpus):
        message = f"{count} of {len(gpus)} GPUs are quarantined, and no other has a fault."
        return condition(GPU_HEALTHY, True, QUARANTINED, message)
    return condition(GPU_HEALTHY, True, "NoFault", "No GPU has a fault.")


def _is_faulty(gpu: GpuStatus) -> bool:
    if gpu.reason == VALIDATION_FAILED:
        return True
    if gpu.active_faults:
        return not all(map(is_warning, gpu.active_faults))
    return gpu.fault not in ("", *_WARNING_REASONS)


def _describe(gpus: list[GpuStatus], total: int, what: str) -> str:
    listed = join_truncated([f"{gpu.fault or gpu.reason} at {gpu.address}" for gpu in gpus])
    return f"GPUs with {what}: {len(gpus)} of {total} ({listed}). See `gpuyard doctor`."
