"""Nodes whose cards are cut by the agent's own planner: once, or whenever pods wait."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from gpuyard.api.mig import Wanted
from gpuyard.api.names import GPU_RESOURCE
from gpuyard.model.hardware import Gpu
from gpuyard.model.units import resource_of
from gpuyard.model.workload import Workload
from gpuyard.planner import placement, slices
from gpuyard.planner.replay.clock import Ask, Fleet, Grant, Queues, Run, Task

# What a job waits for a device that has to be made.
RECUT_SECONDS = 3


class _Card:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.holds: dict[str, list[placement.Hold]] = {}
        # Until it is reached, which takes a while only if it is a drain.
        self.wanted: Wanted | None = None
        self.ready: dict[str, float] = {}
        self.settle(-math.inf)

    def settle(self, now: float) -> bool:
        """Does the agent's part, and returns whether that finished a change."""
        change = self.wanted and slices.plan(self.gpu, self.wanted, self.holds.keys())
        if change and change.blocked_by:
            going = change.doomed - change.blocked_by
            kept = (each for each in self.gpu.instances if each.slices[0].uuid not in going)
            self.gpu = replace(self.gpu, instances=tuple(kept))
        elif change:
            self.gpu, self.wanted = slices.after(self.gpu, change), None
        gpu = self.gpu
        found = {each.uuid: resource_of(each.name) for i in gpu.instances for each in i.slices}
        found = found if gpu.mig_enabled else {gpu.uuid: GPU_RESOURCE}
        self.ready = {uuid: self.ready.get(uuid, now + RECUT_SECONDS) for uuid in found}
        self.free = {uuid: name for uuid, name in found.items() if uuid not in self.holds}
        self.board = placement.board_of(gpu, self.holds, self.wanted)
        return bool(change and not change.blocked_by)


class Static(Fleet):
    """`layouts` has how each card of each node is cut. Pods fill nodes and cards in order."""

    def __init__(self, gpu: Gpu, layouts: Sequence[Sequence[Wanted]]) -> None:
        self._nodes = [
            [_Card(_cut(gpu, index, wanted)) for index, wanted in enumerate(cards)]
            for cards in layouts
        ]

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
                card.holds[uuid] = [placement.Hold(now)]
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
        pods = [_workload(task) for queue in waiting.values() for task in queue[:depth]]
        changes = placement.plan(pods, self._hosts(), now).changes if pods else {}
        made = False
        for node, cards in enumerate(self._nodes):
            for card in cards:
                if (wanted := changes.get(str(node), {}).get(card.gpu.uuid)) != card.wanted:
                    card.wanted = wanted
                    # Dropping a drain brings devices back too.
                    made |= card.settle(now) or not wanted
        overdue = (pod.created + placement.PATIENCE for pod in pods)
        return now if made else min((at for at in overdue if at > now), default=math.inf)

    def _hosts(self) -> list[placement.Host]:
        return [
            placement.Host(name=str(node), free={}, boards=tuple(card.board for card in cards))
            for node, cards in enumerate(self._nodes)
        ]


def _cut(gpu: Gpu, index: int, wanted: Wanted) -> Gpu:
    gpu = replace(gpu, index=index, uuid=f"GPU-{index}")
    return slices.after(gpu, slices.plan(gpu, wanted))


def _workload(task: Task) -> Workload:
    return Workload(
        key=f"{task.line:09}",
        requests={task.ask.size.resource: task.ask.devices},
        priority=-task.minus_priority,
        created=task.submit,
    )
