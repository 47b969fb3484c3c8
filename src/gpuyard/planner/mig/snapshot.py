"""Boards, from what is known of a node's cards."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.api.mig import MigConfig, Profile
from gpuyard.api.names import GPU_RESOURCE
from gpuyard.api.policy import MOST_REPLICAS, PolicySpec, Sharing
from gpuyard.model.geometry import span, width
from gpuyard.model.hardware import Gpu, Hardware, Problem
from gpuyard.model.layouts import LayoutError
from gpuyard.model.physical_devices import is_named, resource_of
from gpuyard.model.problems import VALIDATING
from gpuyard.model.profiles import UNPLACED
from gpuyard.planner.mig import changes
from gpuyard.planner.mig.packing import (
    ALL_CELLS,
    WHOLE,
    DeviceType,
    Geometry,
    GpuPartitions,
    Partition,
)

_NO_RESET_FROM = (9, 0)


class DeviceUse(Struct, frozen=True):
    """A pod's use of a device. A `long_running` one is not expected to end, so no drain
    waits for it."""

    since: float
    long_running: bool = False


Holds = Mapping[str, Sequence[DeviceUse]]

_FOR_GOOD = (DeviceUse(0, long_running=True),) * MOST_REPLICAS


def partitions_of_node(
    hardware: Hardware,
    spec: PolicySpec,
    holds: Holds | None = None,
    wanted: Mapping[str, MigConfig] | None = None,
) -> tuple[GpuPartitions, ...]:
    """The cards that work and that `spec` offers. Both mappings are by UUID."""
    boards = []
    for card in hardware.cards:
        gpu = card.gpu
        if not gpu or _is_out(card.problem) or is_named(gpu, spec.exclude):
            continue
        # A slice with a fault keeps its place, and is of no use to anyone.
        out = {uuid: _FOR_GOOD for uuid, why in card.slice_problems.items() if _is_out(why)}
        sharing = tuple(rule for rule in spec.sharing if not rule.gpus or is_named(gpu, rule.gpus))
        boards.append(
            partitions_of_gpu(gpu, {**(holds or {}), **out}, (wanted or {}).get(gpu.uuid), sharing)
        )
    return tuple(boards)


def _is_out(problem: Problem | None) -> bool:
    """Each new device is checked first. Overlooking it for that moment would cut a second."""
    return problem is not None and problem.reason != VALIDATING.reason


def partitions_of_gpu(
    gpu: Gpu, holds: Holds, wanted: MigConfig | None = None, sharing: tuple[Sharing, ...] = ()
) -> GpuPartitions:
    """The card as it will be once it is cut as `wanted`, or as it is if pods are in the way."""
    geometry = _geometry(gpu.profiles, sharing, gpu.compute_capability < _NO_RESET_FROM)
    board = GpuPartitions(gpu.uuid, geometry, _pieces(gpu, holds, sharing))
    if not wanted or wanted == board.wanted:
        return board
    reserved_for = tuple(_shape(name, sharing).resource for name in wanted.slices or [WHOLE])
    try:
        change = changes.plan(gpu, wanted, holds.keys())
    except LayoutError:
        return replace(board, reserved_for=reserved_for)
    if not change.blocked_by:
        return replace(board, partitions=_pieces(changes.after(gpu, change), holds, sharing))
    in_the_way = _pieces(gpu, {uuid: holds[uuid] for uuid in change.blocked_by}, sharing)
    uncounted = tuple(piece.device_type.resource for piece in in_the_way for _ in range(piece.used))
    return replace(board, reserved_for=reserved_for, uncounted=uncounted)


def _pieces(gpu: Gpu, holds: Holds, sharing: tuple[Sharing, ...]) -> tuple[Partition, ...]:
    if not gpu.mig_enabled:
        return (_piece(_shape(WHOLE, sharing), ALL_CELLS, holds.get(gpu.uuid, ())),)
    total = width(gpu.profiles) or 1
    return tuple(
        _piece(
            _shape(each.name, sharing, instance.profile, instance.size / total),
            ALL_CELLS if instance.start == UNPLACED else span(instance.start, instance.size),
            holds.get(each.uuid, ()),
        )
        for instance in gpu.instances
        for each in instance.slices
    )


def _piece(shape: DeviceType, cells: int, holds: Sequence[DeviceUse]) -> Partition:
    if not holds:
        return Partition(shape, cells)
    since = min(hold.since for hold in holds)
    used = min(len(holds), shape.replicas)
    return Partition(shape, cells, used, since, any(hold.long_running for hold in holds))


@lru_cache(maxsize=256)
def _geometry(
    profiles: tuple[Profile, ...], sharing: tuple[Sharing, ...], disable_needs_reset: bool
) -> Geometry:
    shapes = [
        replace(
            _shape(each.name, sharing, each.name, each.size / width(profiles)),
            places=tuple(span(start, each.size) for start in each.starts),
        )
        for each in profiles
        if each.starts
    ]
    if shapes and not disable_needs_reset:
        shapes.append(replace(_shape(WHOLE, sharing), places=(ALL_CELLS,)))
    return Geometry(profiles, shapes, disable_needs_reset)


@lru_cache(maxsize=1024)
def _shape(
    name: str, sharing: tuple[Sharing, ...], profile: str = "", share: float = 1
) -> DeviceType:
    resource = GPU_RESOURCE if name == WHOLE else resource_of(name)
    rule = next((rule for rule in sharing if rule.resource == resource), None)
    return DeviceType(
        name=name,
        resource=(rule and rule.rename) or resource,
        share=share,
        replicas=rule.replicas if rule else 1,
        profile=profile,
    )
