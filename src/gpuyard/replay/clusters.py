"""Simulated clusters whose GPUs the agent's planner partitions, either once or on demand."""

import math
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from gpuyard.api.mig import MigConfig
from gpuyard.api.names import GPU_RESOURCE
from gpuyard.model.hardware import Gpu
from gpuyard.model.physical_devices import resource_of
from gpuyard.model.pods import PodInfo
from gpuyard.model.quantity import PODS
from gpuyard.planner import scheduling
from gpuyard.planner.mig import changes as slices
from gpuyard.replay.scheduler import Placement, Queues, Request, Run, SimulatedCluster, Task

# How long a job waits for a MIG device that has to be created.
PARTITION_SECONDS = 3
_PODS_PER_NODE = 110


class _SimulatedGpu:
    """One GPU, with the devices that jobs use and the MIG configuration that it should reach."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.uses: dict[str, list[scheduling.DeviceUse]] = {}
        # Set until the GPU has this configuration, which waits only for slices in use.
        self.wanted: MigConfig | None = None
        self.ready: dict[str, float] = {}
        self.apply_wanted(-math.inf)

    def apply_wanted(self, now: float) -> bool:
        """Moves towards `wanted` as the agent would. Returns whether a change was completed."""
        change = self.wanted and slices.plan(self.gpu, self.wanted, self.uses.keys())
        if change and change.blocked_by:
            destroyed = change.to_destroy - change.blocked_by
            kept = (each for each in self.gpu.instances if each.slices[0].uuid not in destroyed)
            self.gpu = replace(self.gpu, instances=tuple(kept))
        elif change:
            self.gpu, self.wanted = slices.after(self.gpu, change), None
        gpu = self.gpu
        found = {each.uuid: resource_of(each.name) for i in gpu.instances for each in i.slices}
        found = found if gpu.mig_enabled else {gpu.uuid: GPU_RESOURCE}
        self.ready = {uuid: self.ready.get(uuid, now + PARTITION_SECONDS) for uuid in found}
        self.free = {uuid: name for uuid, name in found.items() if uuid not in self.uses}
        self.partitions = scheduling.partitions_of_gpu(gpu, self.uses, self.wanted)
        return bool(change and not change.blocked_by)


class StaticCluster(SimulatedCluster):
    """Nodes with fixed MIG layouts. Jobs fill nodes and GPUs in order.

    `layouts` has the MIG configuration of each GPU of each node.
    """

    def __init__(self, gpu: Gpu, layouts: Sequence[Sequence[MigConfig]]) -> None:
        self.layouts = layouts
        self._gpu = gpu
        self._nodes: list[list[_SimulatedGpu]] = [[] for _ in layouts]
        for node in range(len(layouts)):
            self.add(node)

    def add(self, node: int) -> None:
        """Starts a node, with freshly partitioned GPUs."""
        configs = enumerate(self.layouts[node])
        self._nodes[node] = [
            _SimulatedGpu(_partitioned(self._gpu, index, wanted)) for index, wanted in configs
        ]

    def remove(self, node: int) -> None:
        self._nodes[node] = []

    def free_on(self, node: int) -> dict[str, int]:
        return Counter(name for card in self._nodes[node] for name in card.free.values())

    def node_infos(self) -> list[scheduling.NodeInfo]:
        up = (node for node, cards in enumerate(self._nodes) if cards)
        return [self._node_info(node) for node in up]

    def _node_info(self, node: int) -> scheduling.NodeInfo:
        return scheduling.NodeInfo(name=str(node), free=self.free_on(node))

    def place(self, request: Request, now: float) -> Placement | None:
        resource = request.size.resource
        for node, cards in enumerate(self._nodes):
            free = [c for c in cards for name in c.free.values() if name == resource]
            if (
                len(free) - sum(c.partitions.uncounted.count(resource) for c in cards)
                < request.devices
            ):
                continue
            devices, start = [], now
            for card in sorted(free, key=lambda c: -c.partitions.share_in_use)[: request.devices]:
                uuid = next(uuid for uuid, name in card.free.items() if name == resource)
                devices.append((card.gpu.index, uuid))
                start = max(start, card.ready[uuid])
                card.uses[uuid] = [scheduling.DeviceUse(now)]
                card.apply_wanted(now)
            return Placement(node, start, tuple(devices))
        return None

    def release(self, run: Run) -> None:
        for index, uuid in run.placement.devices:
            card = self._nodes[run.placement.node][index]
            del card.uses[uuid]
            card.apply_wanted(run.end)


class OnDemandCluster(StaticCluster):
    """Nodes whose GPUs are repartitioned for the waiting jobs, by the controller's planner."""

    def reconcile(self, waiting: Queues, now: float) -> float:
        # Only the head of each queue is planned: later tasks cannot start before these.
        depth = len(self._nodes) + 1
        pods = [pod_info(task) for queue in waiting.values() for task in queue[:depth]]
        changes = scheduling.plan(pods, self.node_infos(), now).changes if pods else {}
        made = False
        for node, cards in enumerate(self._nodes):
            for card in cards:
                if (wanted := changes.get(str(node), {}).get(card.gpu.uuid)) != card.wanted:
                    card.wanted = wanted
                    # Cancelling a reservation also makes devices available again.
                    made |= card.apply_wanted(now) or not wanted
        overdue = (pod.created + scheduling.STARVATION_SECONDS for pod in pods)
        return now if made else min((at for at in overdue if at > now), default=math.inf)

    def _node_info(self, node: int) -> scheduling.NodeInfo:
        on_demand_gpus = tuple(card.partitions for card in self._nodes[node])
        return scheduling.NodeInfo(
            name=str(node), free={PODS: _PODS_PER_NODE}, on_demand_gpus=on_demand_gpus
        )


def _partitioned(gpu: Gpu, index: int, wanted: MigConfig) -> Gpu:
    gpu = replace(gpu, index=index, uuid=f"GPU-{index}")
    return slices.after(gpu, slices.plan(gpu, wanted))


def pod_info(task: Task) -> PodInfo:
    return PodInfo(
        key=f"{task.line:09}",
        requests={task.request.size.resource: task.request.devices},
        priority=-task.negated_priority,
        created=task.submit,
    )
