"""One card as a row of memory slices, with pieces laid on it.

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

    It is `one_way` if turning MIG off again would need a reset.
    """

    def __init__(
        self, profiles: Sequence[Profile], shapes: Iterable[DeviceType], one_way: bool
    ) -> None:
        self.shapes: dict[str, DeviceType] = {}
        for shape in sorted(shapes, key=lambda each: each.share):
            self.shapes.setdefault(shape.resource, shape)
        self.full_size = next(reversed(self.shapes), "")
        self.one_way = one_way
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
            for shape in self.shapes.values()
            for cells in shape.places
            if not cells & taken
        )

    def _room(
        self, taken: int, profiles: tuple[str, ...], spare: int, draining: bool
    ) -> dict[str, "PartitionOption"]:
        cuts = {}
        before, whole = self._promise(taken), spare == ALL_CELLS
        for resource, shape in self.shapes.items():
            options = [
                (before - self._promise(taken | cells), whole + bool(cells & spare), cells)
                for cells in shape.places
                if not cells & taken
            ]
            if options and self.has_engines_for(tuple(sorted((*profiles, shape.profile)))):
                lost, upheaval, cells = min(options)
                cost = Cost(draining, whole and self.one_way, lost, upheaval)
                cuts[resource] = PartitionOption(cost, cells, len(options) * shape.replicas)
        return cuts


class Cost(Struct, frozen=True, order=True, cache_hash=True):
    """Of a cut, with the worst harm first."""

    spoils_drain: bool
    one_way: bool
    lost_promise: float
    upheaval: int


class PartitionOption(Struct, frozen=True, order=True):
    """The cheapest place for a shape. All its open places would give no more than `most` units."""

    cost: Cost
    cells: int
    most: int


class Partition(Struct, frozen=True, gc=False):
    """A device. `used` counts its replicas that pods have or are about to get.

    `since` is when its oldest holder began. One that `stays` is never drained away: it is promised
    to a pod, or held by one that is not expected to end.
    """

    shape: DeviceType
    cells: int
    used: int = 0
    since: float = 0
    stays: bool = False


class GpuPartitions(Struct, frozen=True, gc=False):
    """A card that is `drained_for` some resources offers nothing until it has room for them.

    The devices in the way are `uncounted`: they have left the node's allocatable while their pods'
    requests remain, so each hides one free device of its resource from the scheduler.
    """

    uuid: str
    geometry: Geometry
    pieces: tuple[Partition, ...] = ()
    drained_for: tuple[str, ...] = ()
    uncounted: tuple[str, ...] = ()

    @property
    def names(self) -> Counter[str]:
        return Counter(piece.shape.name for piece in self.pieces)

    @property
    def sliced(self) -> bool:
        return not self.pieces or self.pieces[0].shape.name != WHOLE

    @property
    def wanted(self) -> MigConfig:
        return MigConfig(mig=True, slices=dict(self.names)) if self.sliced else MigConfig(mig=False)

    @property
    def share_in_use(self) -> float:
        return sum(piece.shape.share for piece in self.pieces if piece.used)

    def room(self) -> dict[str, PartitionOption]:
        """The best cut for each resource that fits beside the pieces in use."""
        taken, spare, profiles = 0, 0, []
        for piece in self.pieces:
            if piece.used:
                taken |= piece.cells
                profiles.append(piece.shape.profile)
            else:
                spare |= piece.cells
        return self.geometry.room(taken, tuple(profiles), spare, bool(self.drained_for))

    def claim(self, resource: str) -> "GpuPartitions | None":
        """With one more unit in use of a device that it has."""
        for position, piece in enumerate(self.pieces):
            if piece.shape.resource == resource and piece.used < piece.shape.replicas:
                pieces = list(self.pieces)
                pieces[position] = replace(piece, used=piece.used + 1, stays=True)
                return replace(self, pieces=tuple(pieces))
        return None

    def cut(self, resource: str, cells: int) -> "GpuPartitions":
        """With a new device in use, and without the free ones that were in its way."""
        pieces = [Partition(self.geometry.shapes[resource], cells, used=1, stays=True)]
        pieces += (piece for piece in self.pieces if piece.used)
        for piece in self.pieces:
            if not piece.used and not piece.cells & cells:
                profiles = sorted(each.shape.profile for each in (*pieces, piece))
                if self.geometry.has_engines_for(tuple(profiles)):
                    pieces.append(piece)
        return GpuPartitions(self.uuid, self.geometry, tuple(pieces))


def claim_one(boards: list[GpuPartitions], resource: str) -> bool:
    """Takes a free device, from the fullest card so that the others can be merged."""
    claimed = {
        position: after
        for position, board in enumerate(boards)
        if not board.drained_for and (after := board.claim(resource))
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
