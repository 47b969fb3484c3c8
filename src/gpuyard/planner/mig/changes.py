"""Plans the steps that take a GPU from its present MIG slices to a desired MIG config."""

import uuid
from collections.abc import Iterable, Iterator, Sequence, Set
from itertools import count

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.api.mig import Instance, MigConfig, Profile, Slice
from gpuyard.model import geometry
from gpuyard.model.geometry import Parts, Placed
from gpuyard.model.hardware import Gpu
from gpuyard.model.layouts import LayoutError, checked, counts_of
from gpuyard.model.profiles import UNPLACED, slice_counts, slice_name
from gpuyard.planner.mig.arrangement import ExistingInstance, best, survivors
from gpuyard.planner.mig.steps import (
    CreateInstance,
    CreateSlice,
    DestroyInstance,
    DestroySlice,
    SetMode,
    Step,
)


class MigPlan(Struct, frozen=True, kw_only=True):
    """The steps towards a MIG config, and the devices that they affect.

    Plan again once `steps` are done, and whenever a device in `blocked_by` becomes free.
    """

    # What can be done now without touching a busy device, in order.
    steps: tuple[Step, ...] = ()
    # The UUID of every device that will be destroyed, now or later. Turning MIG on counts as
    # destroying the whole-GPU device.
    to_destroy: frozenset[str] = frozenset()
    # The busy devices among `to_destroy`, or else the GPU if it is busy and its mode must change.
    blocked_by: frozenset[str] = frozenset()
    # The mode and the instances at the end.
    mig: bool
    target: geometry.Arrangement = ()

    @property
    def done(self) -> bool:
        return not self.steps and not self.blocked_by


def plan(gpu: Gpu, config: MigConfig, busy: Set[str] = frozenset()) -> MigPlan:
    """Plans the fewest changes that give `config`, keeping the `busy` UUIDs if at all possible.

    The GPU's own UUID in `busy` marks all its slices as busy. Raises LayoutError if the GPU cannot
    hold `config`. For a GPU that reports no MIG profiles yet, only the mode is planned.
    """
    counts = counts_of(gpu, config)
    placeable = geometry.width(gpu.profiles) and all(i.start != UNPLACED for i in gpu.instances)
    if gpu.mig_enabled and not placeable and (counts or gpu.instances):
        return _plan_without_placements(gpu, config)
    slices = [each.uuid for instance in gpu.instances for each in instance.slices]
    if gpu.uuid in busy:
        busy = {gpu.uuid, *slices}
    target: geometry.Arrangement = ()
    if placeable and counts:
        target = best(gpu.profiles, counts, tuple(_existing(i, busy) for i in gpu.instances))
    kept = {each.uuid for old in gpu.instances for each in _kept(old, target, busy)}
    to_destroy = frozenset(slices) - kept
    steps = list(_changes(gpu, target, to_destroy - busy, to_destroy & busy))
    blocked_by = to_destroy & busy

    if config.mig == gpu.mig_enabled:
        if gpu.mig_pending:
            steps.insert(0, SetMode(config.mig))
    elif config.mig:
        to_destroy = frozenset([gpu.uuid])
        blocked_by = to_destroy & busy
        steps = [] if blocked_by else [SetMode(True), *steps]
    else:
        blocked_by = blocked_by or frozenset([gpu.uuid]) & busy
        steps += [] if blocked_by else [SetMode(False)]
    return MigPlan(
        steps=tuple(steps),
        to_destroy=to_destroy,
        blocked_by=frozenset(blocked_by),
        mig=config.mig,
        target=target,
    )


def after(gpu: Gpu, plan: MigPlan) -> Gpu:
    """Predicts the GPU once the whole plan is done. New IDs and UUIDs are invented, repeatably."""
    if plan.done:
        return gpu
    old = {(each.profile, each.start): each for each in gpu.instances}
    ids = _unused(each.id for each in gpu.instances)
    instances = []
    for profile, start, parts in plan.target:
        instance = old.get((profile.name, start)) or Instance(
            id=next(ids), profile=profile.name, start=start, size=profile.size
        )
        slices = [each for each in instance.slices if each.uuid not in plan.to_destroy]
        numbers = _unused([each.id for each in instance.slices])
        for part in geometry.without(parts, _parts(slices)):
            slices.append(_predicted_slice(gpu, profile, start, part, next(numbers)))
        instances.append(replace(instance, slices=tuple(slices)))
    return replace(gpu, mig_enabled=plan.mig, mig_pending=False, instances=tuple(instances))


def _plan_without_placements(gpu: Gpu, config: MigConfig) -> MigPlan:
    """Without root, NVML hides the slices' positions. Only a GPU that needs no change passes."""
    if gpu.mig_pending or checked(gpu, config) != MigConfig(mig=True, slices=slice_counts(gpu)):
        raise LayoutError(
            f"GPU {gpu.index} has other slices, and NVML does not report their positions.",
            "Run this as root.",
        )
    return MigPlan(mig=True)


def _parts(slices: Iterable[Slice]) -> Parts:
    return tuple(sorted((each.compute_slices for each in slices), reverse=True))


def _existing(instance: Instance, busy: Set[str]) -> ExistingInstance:
    in_use = _parts(each for each in instance.slices if each.uuid in busy)
    return ExistingInstance(instance.profile, instance.start, _parts(instance.slices), in_use)


def _same_in_target(instance: Instance, target: Iterable[Placed]) -> Placed | None:
    here = (p for p in target if p.start == instance.start and p.profile.name == instance.profile)
    return next(here, None)


def _kept(instance: Instance, target: Iterable[Placed], busy: Set[str]) -> Iterator[Slice]:
    if not (new := _same_in_target(instance, target)):
        return
    old = _existing(instance, busy)
    sizes = list(survivors(new.profile.compute_slices, old.parts, old.busy, new.parts)[1])
    for each in sorted(instance.slices, key=lambda each: each.uuid not in busy):
        if each.compute_slices in sizes:
            sizes.remove(each.compute_slices)
            yield each


def _changes(
    gpu: Gpu, target: Sequence[Placed], free_to_destroy: Set[str], blocked: Set[str]
) -> Iterator[Step]:
    """Yields the steps that destroy the free slices, then create what fits beside `blocked`."""
    profiles = {profile.name: profile for profile in gpu.profiles}
    left: dict[tuple[str, int], Placed] = {}
    for old in gpu.instances:
        yield from (
            DestroySlice(each.name, each.uuid)
            for each in old.slices
            if each.uuid in free_to_destroy
        )
        parts = _parts(each for each in old.slices if each.uuid not in free_to_destroy)
        if parts or _same_in_target(old, target):
            left[old.profile, old.start] = Placed(profiles[old.profile], old.start, parts)
        else:
            yield DestroyInstance(profiles[old.profile], old.start)
    held = {old.start for old in gpu.instances if any(s.uuid in blocked for s in old.slices)}
    for new in target:
        profile, start, parts = new
        if present := left.get((profile.name, start)):
            if start not in held:
                yield from _fill(present, geometry.without(parts, present.parts))
        elif not held or start in geometry.free_starts(gpu.profiles, [*left.values()], profile):
            left[profile.name, start] = new
            yield CreateInstance(profile, start)
            yield from _fill(Placed(profile, start, ()), parts)


def _fill(instance: Placed, new: Parts) -> Iterator[CreateSlice]:
    parts = list(instance.parts)
    for part in geometry.creation_order(new):
        parts.append(part)
        yield CreateSlice(instance.profile, instance.start, part, parts.count(part))


def _unused(numbers: Iterable[int]) -> Iterator[int]:
    taken = set(numbers)
    return (number for number in count() if number not in taken)


def _predicted_slice(gpu: Gpu, profile: Profile, start: int, part: int, number: int) -> Slice:
    name = slice_name(profile.name, part)
    smallest = min(each.multiprocessors // each.compute_slices for each in gpu.profiles)
    return Slice(
        uuid=f"MIG-{uuid.uuid5(uuid.NAMESPACE_OID, f'{gpu.uuid}/{name}/{start}/{number}')}",
        name=name,
        id=number,
        compute_slices=part,
        multiprocessors=profile.multiprocessors if name == profile.name else part * smallest,
    )
