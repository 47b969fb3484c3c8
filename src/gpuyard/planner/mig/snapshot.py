"""Builds `GpuPartitions` from a node's hardware, its policy and the devices that pods use."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.api.mig import MigConfig, Profile
from gpuyard.api.names import GPU_RESOURCE
from gpuyard.api.policy import MAX_REPLICAS, PolicySpec, Sharing
from gpuyard.model.geometry import span, width
from gpuyard.model.hardware import Gpu, Hardware, Problem
from gpuyard.model.layouts import LayoutError
from gpuyard.model.physical_devices import is_named, resource_of, sharing_rules
from gpuyard.model.problems import AWAITING_RESET, SLOW_MIG_CHANGE, VALIDATING
from gpuyard.model.profiles import UNPLACED
from gpuyard.planner.mig import changes
from gpuyard.planner.mig.packing import (
    ALL_MEMORY,
    WHOLE,
    DeviceType,
    Geometry,
    GpuPartitions,
    Partition,
)

# From this compute capability (Hopper) on, the MIG mode changes without a GPU reset.
_NO_RESET_FROM = (9, 0)


class DeviceUse(Struct, frozen=True):
    """One pod's use of a device, or of one replica of a device."""

    since: float
    # The pod is not expected to end, so its GPU is never reserved for another pod.
    long_running: bool = False
    # The pod's key.
    pod: str = ""


# By the UUID of a GPU or a MIG slice.
DeviceUses = Mapping[str, Sequence[DeviceUse]]

_NEVER_FREE = (DeviceUse(0, long_running=True),) * MAX_REPLICAS


def partitions_of_node(
    hardware: Hardware,
    spec: PolicySpec,
    uses: DeviceUses | None = None,
    configs: Mapping[str, MigConfig] | None = None,
    fixed_mode: bool = False,
) -> tuple[GpuPartitions, ...]:
    """The partitions of each healthy GPU that the policy does not exclude.

    `configs` has the MIG config that has been requested for a GPU, by the GPU's UUID. With
    `fixed_mode`, a GPU that would need a reset for it does not change its MIG mode.
    """
    found = []
    for card in hardware.cards:
        gpu = card.gpu
        if not gpu or _is_unusable(card.problem) or is_named(gpu, spec.exclude):
            continue
        # A faulty slice keeps its space on the GPU, and no pod can have it.
        faulty = {u: _NEVER_FREE for u, why in card.slice_problems.items() if _is_unusable(why)}
        sharing = sharing_rules(card, spec)
        config = (configs or {}).get(gpu.uuid)
        all_uses = {**(uses or {}), **faulty}
        found.append(partitions_of_gpu(gpu, all_uses, config, sharing, fixed_mode))
    return tuple(found)


def _is_unusable(problem: Problem | None) -> bool:
    """Whether a problem rules a device out. One that only delays a new device does not.

    Leaving such a device out would make the planner create a second one.
    """
    delays = VALIDATING.reason, SLOW_MIG_CHANGE.reason, AWAITING_RESET.reason
    return problem is not None and problem.reason not in delays


def partitions_of_gpu(
    gpu: Gpu,
    uses: DeviceUses,
    config: MigConfig | None = None,
    sharing: tuple[Sharing, ...] = (),
    fixed_mode: bool = False,
) -> GpuPartitions:
    """A GPU's partitions once `config` is applied.

    If pods are in the way of `config`, the result has the present partitions and is reserved.
    """
    needs_reset = gpu.compute_capability < _NO_RESET_FROM
    only_mode = gpu.mig_enabled if fixed_mode and needs_reset else None
    geometry = _geometry(gpu.profiles, sharing, needs_reset, only_mode)
    current = GpuPartitions(gpu.uuid, geometry, _partitions(gpu, uses, sharing))
    if not config or config == current.config or only_mode == (not config.mig):
        return current
    reserved_for = tuple(_device_type(name, sharing).resource for name in config.slices or [WHOLE])
    try:
        change = changes.plan(gpu, config, uses.keys())
    except LayoutError:
        return replace(current, reserved_for=reserved_for)
    if not change.blocked_by:
        return replace(current, partitions=_partitions(changes.after(gpu, change), uses, sharing))
    in_the_way = _partitions(gpu, {uuid: uses[uuid] for uuid in change.blocked_by}, sharing)
    uncounted = tuple(each.device_type.resource for each in in_the_way for _ in range(each.used))
    return replace(current, reserved_for=reserved_for, uncounted=uncounted)


def _partitions(gpu: Gpu, uses: DeviceUses, sharing: tuple[Sharing, ...]) -> tuple[Partition, ...]:
    if not gpu.mig_enabled:
        return (used_partition(_device_type(WHOLE, sharing), ALL_MEMORY, uses.get(gpu.uuid, ())),)
    total = width(gpu.profiles) or 1
    return tuple(
        used_partition(
            _device_type(each.name, sharing, instance.profile, instance.size / total),
            ALL_MEMORY if instance.start == UNPLACED else span(instance.start, instance.size),
            uses.get(each.uuid, ()),
        )
        for instance in gpu.instances
        for each in instance.slices
    )


def used_partition(device_type: DeviceType, mask: int, uses: Sequence[DeviceUse]) -> Partition:
    """The partition of a device that has these uses, if any."""
    if not uses:
        return Partition(device_type, mask)
    since = min(use.since for use in uses)
    used = min(len(uses), device_type.replicas)
    pinned = any(use.long_running for use in uses)
    return Partition(device_type, mask, used, since, pinned, tuple(u.pod for u in uses if u.pod))


@lru_cache(maxsize=256)
def _geometry(
    profiles: tuple[Profile, ...],
    sharing: tuple[Sharing, ...],
    mode_needs_reset: bool,
    only_mode: bool | None,
) -> Geometry:
    """`only_mode` is the MIG mode of a GPU that has to stay in that mode."""
    device_types = [
        replace(
            _device_type(each.name, sharing, each.name, each.size / width(profiles)),
            placements=tuple(span(start, each.size) for start in each.starts),
        )
        for each in profiles
        if each.starts
    ]
    if device_types:
        device_types.append(replace(_device_type(WHOLE, sharing), placements=(ALL_MEMORY,)))
    possible = [each for each in device_types if only_mode != (each.name == WHOLE)]
    needs_reboot = frozenset(each.resource for each in device_types if each not in possible)
    return Geometry(profiles, possible, mode_needs_reset, needs_reboot)


@lru_cache(maxsize=1024)
def _device_type(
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
