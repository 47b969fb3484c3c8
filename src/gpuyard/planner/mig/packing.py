"""One card as a row of memory slices, with partitions laid on it.

Sets of memory slices are bit masks, called cells. A GPU with MIG off is a board with one piece
that covers it, so a change of mode is a cut like any other.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.api.mig import MigConfig, Profile
from gpuyard.model.geometry import shortage

WHOLE = ""
ALL_CELLS = -1


class DeviceType(Struct, frozen=True, kw_only=True, cache_hash=True):
    """A kind of device. `name` is a slice's, or WHOLE, and `share` its part of the memory."""

    name: str
    resource: str
    share: float
    places: tuple[int, ...] = ()
    replicas: int = 1
    # Of the GPU instance that it lies in.
    profile: str = ""


class Geometry:
    """The shapes that a card can be cut into, by resource. Equal cards share one.

    It is `disable_needs_reset` if turning MIG off again would need a reset.
    """

    def __init__(
        self, profiles: Sequence[Profile], shapes: Iterable[DeviceType], disable_needs_reset: bool
    ) -> None:
        self.device_types: dict[str, DeviceType] = {}
        for shape in sorted(shapes, key=lambda each: each.share):
            self.device_types.setdefault(shape.resource, shape)
        self.full_size = next(reversed(self.device_types), "")
        self.disable_needs_reset = disable_needs_reset
        self.room = cache(self._room)
        self.has_engines_for = cache(self._has_engines_for)
        self._profiles = {profile.name: profile for profile in profiles}
        self._promise = cache(self._sum_places)

    def _has_engines_for(self, names: tuple[str, ...]) -> bool:
        instances = [self._profiles[name] for name in names if name in self._profiles]
        return not shortage(list(self._profiles.values()), instances)

    def _sum_places(self, taken: int) -> float:
        """What could still be cut. One large place counts for more than many small ones."""
        return sum(
            shape.share**3
            for shape in self.device_types.values()
            for cells in shape.places
            if not cells & taken
        )

    def _room(
        self, taken: int, profiles: tuple[str, ...], spare: int, draining: bool
    ) -> dict[str, "PartitionOption"]:
        cuts = {}
        before, whole = self._promise(taken), spare == ALL_CELLS
        for resource, shape in self.device_types.items():
            options = [
                (before - self._promise(taken | cells), whole + bool(cells & spare), cells)
                for cells in shape.places
                if not cells & taken
            ]
            if options and self.has_engines_for(tuple(sorted((*profiles, shape.profile)))):
                lost, upheaval, cells = min(options)
                cost = Cost(draining, whole and self.disable_needs_reset, lost, upheaval)
                cuts[resource] = PartitionOption(cost, cells, len(options) * shape.replicas)
        return cuts


class Cost(Struct, frozen=True, order=True, cache_hash=True):
    """Of a cut, with the worst harm first."""

    spoils_drain: bool
    disable_needs_reset: bool
    lost_promise: float
    upheaval: int


class PartitionOption(Struct, frozen=True, order=True):
    """The cheapest place for a shape. All its open places would give no more than `most` units."""

    cost: Cost
    cells: int
    most: int


class Partition(Struct, frozen=True, gc=False):
    """A device. `used` counts its replicas that pods have or are about to get.

    `since` is when its oldest holder began. One that `pinned` is never drained away: it is promised
    to a pod, or held by one that is not expected to end.
    """

    device_type: DeviceType
    cells: int
    used: int = 0
    since: float = 0
    pinned: bool = False


class GpuPartitions(Struct, frozen=True, gc=False):
    """A card that is `reserved_for` some resources offers nothing until it has room for them.

    The devices in the way are `uncounted`: they have left the node's allocatable while their pods'
    requests remain, so each hides one free device of its resource from the scheduler.
    """

    uuid: str
    geometry: Geometry
    partitions: tuple[Partition, ...] = ()
    reserved_for: tuple[str, ...] = ()
    uncounted: tuple[str, ...] = ()

    @property
    def names(self) -> Counter[str]:
        return Counter(piece.device_type.name for piece in self.partitions)

    @property
    def sliced(self) -> bool:
        return not self.partitions or self.partitions[0].device_type.name != WHOLE

    @property
    def wanted(self) -> MigConfig:
        return MigConfig(mig=True, slices=dict(self.names)) if self.sliced else MigConfig(mig=False)

    @property
    def share_in_use(self) -> float:
        return sum(piece.device_type.share for piece in self.partitions if piece.used)

    def room(self) -> dict[str, PartitionOption]:
        """The best cut for each resource that fits beside the partitions in use."""
        taken, spare, profiles = 0, 0, []
        for piece in self.partitions:
            if piece.used:
                taken |= piece.cells
                profiles.append(piece.device_type.profile)
            else:
                spare |= piece.cells
        return self.geometry.room(taken, tuple(profiles), spare, bool(self.reserved_for))

    def assign(self, resource: str) -> "GpuPartitions | None":
        """With one more unit in use of a device that it has."""
        for position, piece in enumerate(self.partitions):
            if piece.device_type.resource == resource and piece.used < piece.device_type.replicas:
                partitions = list(self.partitions)
                partitions[position] = replace(piece, used=piece.used + 1, pinned=True)
                return replace(self, partitions=tuple(partitions))
        return None

    def cut(self, resource: str, cells: int) -> "GpuPartitions":
        """With a new device in use, and without the free ones that were in its way."""
        partitions = [Partition(self.geometry.device_types[resource], cells, used=1, pinned=True)]
        partitions += (piece for piece in self.partitions if piece.used)
        for piece in self.partitions:
            if not piece.used and not piece.cells & cells:
                profiles = sorted(each.device_type.profile for each in (*partitions, piece))
                if self.geometry.has_engines_for(tuple(profiles)):
                    partitions.append(piece)
        return GpuPartitions(self.uuid, self.geometry, tuple(partitions))


def assign_one(boards: list[GpuPartitions], resource: str) -> bool:
    """Takes a free device, from the fullest card so that the others can be merged."""
    claimed = {
        position: after
        for position, board in enumerate(boards)
        if not board.reserved_for and (after := board.assign(resource))
    }
    if claimed:
        fullest = max(claimed, key=lambda at: boards[at].share_in_use)
        boards[fullest] = claimed[fullest]
    return bool(claimed)


def cut_one(boards: list[GpuPartitions], resource: str) -> bool:
    """Makes a device where that costs least."""
    options = [
        (cut, position)
        for position, board in enumerate(boards)
        if (cut := board.room().get(resource))
    ]
    if options:
        cut, position = min(options)
        boards[position] = boards[position].cut(resource, cut.cells)
    return bool(options)
