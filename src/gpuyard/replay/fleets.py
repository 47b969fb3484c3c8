"""Nodes whose cards are cut by the agent's own planner: once, or whenever pods wait."""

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
from gpuyard.replay.clock import Ask, Fleet, Grant, Queues, Run, Task

# What a job waits for a device that has to be made.
RECUT_SECONDS = 3
_PODS_PER_NODE = 110


class _Card:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.holds: dict[str, list[scheduling.DeviceUse]] = {}
        # Until it is reached, which takes a while only if it is a drain.
        self.wanted: MigConfig | None = None
        self.ready: dict[str, float] = {}
        self.settle(-math.inf)

    def settle(self, now: float) -> bool:
        """Does the agent's part, and returns whether that finished a change."""
        change = self.wanted and slices.plan(self.gpu, self.wanted, self.holds.keys())
        if change and change.blocked_by:
            going = change.to_destroy - change.blocked_by
            kept = (each for each in self.gpu.instances if each.slices[0].uuid not in going)
            self.gpu = replace(self.gpu, instances=tuple(kept))
        elif change:
            self.gpu, self.wanted = slices.after(self.gpu, change), None
        gpu = self.gpu
        found = {each.uuid: resource_of(each.name) for i in gpu.instances for each in i.slices}
        found = found if gpu.mig_enabled else {gpu.uuid: GPU_RESOURCE}
        self.ready = {uuid: self.ready.get(uuid, now + RECUT_SECONDS) for uuid in found}
        self.free = {uuid: name for uuid, name in found.items() if uuid not in self.holds}
        self.board = scheduling.partitions_of_gpu(gpu, self.holds, self.wanted)
        return bool(change and not change.blocked_by)


class Static(Fleet):
    """`layouts` has how each card of each node is cut. Pods fill nodes and cards in order."""

    def __init__(self, gpu: Gpu, layouts: Sequence[Sequence[MigConfig]]) -> None:
        self.layouts = layouts
        self._gpu = gpu
        self._nodes: list[list[_Card]] = [[] for _ in layouts]
        for node in range(len(layouts)):
            self.add(node)

    def add(self, node: int) -> None:
        """Brings it up with new cards."""
        cuts = enumerate(self.layouts[node])
        self._nodes[node] = [_Card(_cut(self._gpu, index, wanted)) for index, wanted in cuts]

    def remove(self, node: int) -> None:
        self._nodes[node] = []

    def free_on(self, node: int) -> dict[str, int]:
        return Counter(name for card in self._nodes[node] for name in card.free.values())

    def hosts(self) -> list[scheduling.NodeInfo]:
        up = (node for node, cards in enumerate(self._nodes) if cards)
        return [self._host(node) for node in up]

    def _host(self, node: int) -> scheduling.NodeInfo:
        return scheduling.NodeInfo(name=str(node), free=self.free_on(node))

    def take(self, ask: Ask, now: float) -> Grant | None:
        resource = ask.size.resource
        for node, cards in enumerate(self._nodes):
            free = [c for c in cards for name in c.free.values() if name == resource]
            if len(free) - sum(c.board.uncounted.count(resource) for c in cards) < ask.devices:
                continue
            devices, start = [], now
            for card in sorted(free, key=lambda c: -c.board.share_in_use)[: ask.devices]:
                uuid = next(uuid for uuid, name in card.free.items() if name == resource)
                devices.append((card.gpu.index, uuid))
                start = max(start, card.ready[uuid])
                card.holds[uuid] = [scheduling.DeviceUse(now)]
                card.settle(now)
            return Grant(node, start, tuple(devices))
        return None

    def release(self, run: Run) -> None:
        for index, uuid in run.grant.devices:
            card = self._nodes[run.grant.node][index]
            del card.holds[uuid]
            card.settle(run.end)


class OnDemand(Static):
    def reshape(self, waiting: Queues, now: float) -> float:
        # Further back in a queue nothing can be served before these are.
        depth = len(self._nodes) + 1
        pods = [workload(task) for queue in waiting.values() for task in queue[:depth]]
        changes = scheduling.plan(pods, self.hosts(), now).changes if pods else {}
        made = False
        for node, cards in enumerate(self._nodes):
            for card in cards:
                if (wanted := changes.get(str(node), {}).get(card.gpu.uuid)) != card.wanted:
                    card.wanted = wanted
                    # Dropping a drain brings devices back too.
                    made |= card.settle(now) or not wanted
        overdue = (pod.created + scheduling.STARVATION_SECONDS for pod in pods)
        return now if made else min((at for at in overdue if at > now), default=math.inf)

    def _host(self, node: int) -> scheduling.NodeInfo:
        boards = tuple(card.board for card in self._nodes[node])
        return scheduling.NodeInfo(
            name=str(node), free={PODS: _PODS_PER_NODE}, on_demand_gpus=boards
        )


def _cut(gpu: Gpu, index: int, wanted: MigConfig) -> Gpu:
    gpu = replace(gpu, index=index, uuid=f"GPU-{index}")
    return slices.after(gpu, slices.plan(gpu, wanted))


def workload(task: Task) -> PodInfo:
    return PodInfo(
        key=f"{task.line:09}",
        requests={task.ask.size.resource: task.ask.devices},
        priority=-task.minus_priority,
        created=task.submit,
    )
