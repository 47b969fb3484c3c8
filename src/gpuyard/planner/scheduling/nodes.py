"""A node during one pass, and the three ways in which it can serve a pod."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cached_property
from operator import itemgetter

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.api.mig import MigConfig
from gpuyard.model.resources import is_gpu
from gpuyard.planner.mig.packing import Cost, GpuPartitions, PartitionOption, assign_one, cut_one
from gpuyard.planner.scheduling.types import NodeInfo

# A pod's devices: each resource with its count, the largest shape first.
Demand = tuple[tuple[str, int], ...]

_NO_COST = Cost(False, False, 0, 0)


class Wait(Struct, frozen=True, order=True, gc=False):
    """How long a card may take to empty. A pod that has run for long is likely to go on."""

    pods: int
    log_age: int


class SimulatedNode:
    """`assign`, `cut` and `drain` change nothing unless they can provide every device."""

    def __init__(self, host: NodeInfo, now: float) -> None:
        self.name = host.name
        self.free = dict(host.free)
        self.gpus = list(host.on_demand_gpus)
        self.changes: dict[str, MigConfig] = {}
        # Whether this pass drains one of its cards.
        self.drains = False
        self._now = now
        self._promised: set[str] = set()
        self._on_demand = bool(host.on_demand_gpus)
        # Free devices that the scheduler will not see. A pod needs that many more.
        self._owed = Counter(resource for board in self.gpus for resource in board.uncounted)
        for resource, count in host.unallocated.items():
            self._owed[resource] += _repeat(assign_one, self.gpus, resource, count)
        self._recount()

    def short_of(self, requests: Mapping[str, int]) -> str:
        """A resource other than a device that it has too little of, if there is one."""
        for resource, amount in requests.items():
            if self.free.get(resource, 0) < amount and not is_gpu(resource):
                return resource
        return ""

    def admit(self, requests: Mapping[str, int]) -> None:
        self._promised.update(requests)
        for resource, amount in requests.items():
            if not (self._on_demand and is_gpu(resource)):
                self.free[resource] -= amount

    def assign_rank(self, resource: str) -> tuple[()] | None:
        return () if self.free.get(resource, 0) > 0 else None

    def assign(self, demand: Demand) -> bool:
        """From devices that are free as they are."""
        if any(self.free.get(resource, 0) < count for resource, count in demand):
            return False
        for resource, count in demand:
            _repeat(assign_one, self.gpus, resource, count + self._owed.pop(resource, 0))
        self._recount()
        return True

    def cut_rank(self, resource: str) -> Cost | None:
        if self.free.get(resource, 0) > 0:
            return _NO_COST
        costs = [room[resource].cost for room in self._rooms if resource in room]
        return min(costs) if costs else None

    def cut(self, demand: Demand) -> bool:
        """From free devices and free room."""
        boards = list(self.gpus)
        for resource, count in demand:
            most = sum(room[resource].most for room in self._rooms if resource in room)
            if count > most + max(self.free.get(resource, 0), 0):
                return False
            if _repeat(_provide, boards, resource, count + self._owed[resource]):
                return False
        for before, after in zip(self.gpus, boards, strict=True):
            if after is not before and (before.reserved_for or after.wanted != before.wanted):
                self.changes[after.uuid] = after.wanted
        self.gpus = boards
        for resource, _ in demand:
            del self._owed[resource]
        self._recount()
        return True

    def reserve_rank(self, resource: str) -> Wait | None:
        return self._waits[0][0] if self._waits else None

    def reserve_gpus(self, demand: Demand) -> bool:
        """Sets aside the cards that will be able to provide them soonest."""
        missing, chosen = Counter(dict(demand)), {}
        for board in sorted((b for _, b in self._waits), key=lambda b: _rivalry(b, demand)):
            held = {piece.device_type.resource for piece in board.partitions if piece.used}
            # A new drain there would hide from the scheduler what another pod is about to get.
            if held & self._promised and not board.reserved_for:
                continue
            goal, provided = _emptied_for(board, missing)
            if provided:
                missing, chosen[board] = missing - provided, goal
        if missing:
            return False
        for board, goal in chosen.items():
            # Devices that are there already pass to the pod when their holders end.
            if goal.names - board.names:
                self.changes[board.uuid], self.drains = goal.wanted, True
        self.gpus = [board for board in self.gpus if board not in chosen]
        self._recount()
        return True

    @cached_property
    def _rooms(self) -> list[dict[str, PartitionOption]]:
        return [room for board in self.gpus if (room := board.room())]

    @cached_property
    def _waits(self) -> list[tuple[Wait, GpuPartitions]]:
        """The cards that may be drained, the soonest to empty first."""
        found = []
        for board in self.gpus:
            pods, since = 0, self._now - 1
            for piece in board.partitions:
                if piece.pinned:
                    break
                pods += piece.used
                if piece.used and piece.since < since:
                    since = piece.since
            else:
                found.append((Wait(pods, int(math.log2(self._now - since))), board))
        return sorted(found, key=itemgetter(0))

    def _recount(self) -> None:
        if not self._on_demand:
            return
        self.free = free = {name: left for name, left in self.free.items() if not is_gpu(name)}
        for board in self.gpus:
            for piece in board.partitions:
                shape = piece.device_type
                spare = 0 if board.reserved_for else shape.replicas - piece.used
                free[shape.resource] = free.get(shape.resource, 0) + spare
        for resource, count in self._owed.items():
            if resource in free:
                free[resource] -= count
        for derived in ("_rooms", "_waits"):
            vars(self).pop(derived, None)


def _rivalry(board: GpuPartitions, demand: Demand) -> int:
    """A pod's own drain comes first, and another's last."""
    own = any(resource in board.reserved_for for resource, _ in demand)
    return -1 if own else bool(board.reserved_for)


def _emptied_for(board: GpuPartitions, missing: Counter[str]) -> tuple[GpuPartitions, Counter[str]]:
    """The card with as much of what is missing as it can hold. A drain keeps to its purpose."""
    asked = {r: n for r, n in missing.items() if r in board.reserved_for} or missing
    kept = (
        replace(piece, used=0) for piece in board.partitions if piece.device_type.resource in asked
    )
    boards = [GpuPartitions(board.uuid, board.geometry, tuple(kept))]
    provided = Counter({r: n - _repeat(_provide, boards, r, n) for r, n in asked.items()})
    return boards[0], +provided


def _provide(boards: list[GpuPartitions], resource: str) -> bool:
    return assign_one(boards, resource) or cut_one(boards, resource)


def _repeat(
    step: Callable[[list[GpuPartitions], str], bool],
    boards: list[GpuPartitions],
    resource: str,
    count: int,
) -> int:
    """Returns how many are still missing."""
    while count and step(boards, resource):
        count -= 1
    return count
