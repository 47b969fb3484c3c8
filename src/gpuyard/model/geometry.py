"""What fits on a card: every way of placing some slices, worked out from its profiles alone."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import chain, combinations, product
from operator import attrgetter
from typing import NamedTuple

from gpuyard.api.mig import Profile
from gpuyard.model.profiles import Shape

# The compute slices of each slice in one GPU instance, largest first.
Parts = tuple[int, ...]
Counts = tuple[tuple[Shape, int], ...]

# What instances share besides memory. The largest profile has all that the card has of each.
_SHARED = {
    "compute slices": attrgetter("compute_slices"),
    "optical flow engines": attrgetter("ofa_engines"),
    "JPEG engines": attrgetter("jpeg_engines"),
    "video decoders": attrgetter("decoders"),
    "video encoders": attrgetter("encoders"),
}


class Placed(NamedTuple):
    """A GPU instance in its place."""

    profile: Profile
    start: int
    parts: Parts


Arrangement = tuple[Placed, ...]


def width(profiles: Iterable[Profile]) -> int:
    """How many memory slices the card has."""
    return max((start + each.size for each in profiles for start in each.starts), default=0)


def span(start: int, size: int) -> int:
    """A run of slices, as a bit for each."""
    return ((1 << size) - 1) << start


def shortage(profiles: Sequence[Profile], instances: Sequence[Profile]) -> str:
    """What the card has too little of for these instances, wherever they lie. Empty if nothing."""
    for profile in dict.fromkeys(instances):
        if instances.count(profile) > profile.max_count:
            return f"it holds at most {profile.max_count} of {profile.name}"
    for what, amount in _SHARED.items():
        needed, present = sum(map(amount, instances)), max(map(amount, profiles))
        if needed > present:
            return f"that takes {needed} {what}, and it has {present}"
    return ""


def free_starts(profiles: Sequence[Profile], taken: Sequence[Placed], new: Profile) -> list[int]:
    """Where one more instance could go."""
    used = sum(span(each.start, each.profile.size) for each in taken)
    starts = [start for start in new.starts if not span(start, new.size) & used]
    if starts and shortage(profiles, [*(each.profile for each in taken), new]):
        return []
    return starts


@lru_cache(maxsize=1024)
def arrangements(profiles: tuple[Profile, ...], counts: Counts) -> tuple[Arrangement, ...]:
    """Every way in which an empty card can hold exactly these slices."""
    if sum(shape.compute_slices * count for shape, count in counts) > max(
        each.compute_slices for each in profiles
    ):
        return ()
    choices = []
    for profile in sorted(profiles, key=attrgetter("size"), reverse=True):
        asked = ([s.compute_slices] * count for s, count in counts if s.profile == profile.name)
        parts = tuple(sorted(chain.from_iterable(asked), reverse=True))
        groupings = _groupings(profile.compute_slices, parts)
        choices.append([[(profile, group) for group in groups] for groups in groupings])
    found: list[Arrangement] = []
    for choice in product(*choices):
        instances = list(chain.from_iterable(choice))
        if not shortage(profiles, [profile for profile, _ in instances]):
            found += _placements(instances, 0, ())
    return tuple(found)


def _placements(
    instances: Sequence[tuple[Profile, Parts]], used: int, done: Arrangement
) -> Iterator[Arrangement]:
    if len(done) == len(instances):
        yield done
        return
    profile, parts = instances[len(done)]
    # Swapping two instances that are alike gives nothing new.
    twin = done and instances[len(done) - 1] == (profile, parts)
    for start in profile.starts:
        bits = span(start, profile.size)
        if not bits & used and not (twin and start < done[-1].start):
            yield from _placements(instances, used | bits, (*done, Placed(profile, start, parts)))


@cache
def _groupings(total: int, parts: Parts) -> tuple[tuple[Parts, ...], ...]:
    """Every way of dealing `parts` out to instances of `total` compute slices."""
    if not parts:
        return ((),)
    found = set()
    for others in subsets(parts[1:]):
        group = (parts[0], *others)
        if can_add(total, (), group):
            rests = _groupings(total, without(parts, group))
            found |= {tuple(sorted((group, *rest))) for rest in rests}
    return tuple(sorted(found))


def subsets(parts: Parts) -> list[Parts]:
    return sorted({some for n in range(len(parts) + 1) for some in combinations(parts, n)})


def without(parts: Parts, some: Iterable[int]) -> Parts:
    rest = list(parts)
    for part in some:
        rest.remove(part)
    return tuple(rest)


def part_starts(total: int, part: int) -> range:
    """Where a slice can lie in its instance.

    NVML tells this only of an instance that exists, so it is the one rule not read from the card.
    """
    if part != total and (part > 4 or (total, part) == (4, 3)):
        return range(0)
    return range(0, total - part + 1, 1 << (part - 1).bit_length())


def creation_order(parts: Parts) -> Parts:
    """The driver places slices. Threes go after twos, which would not fit in what they leave."""
    return tuple(sorted(parts, key=lambda part: (part % 2, -part)))


@cache
def can_add(total: int, kept: Parts, new: Parts) -> bool:
    """Whether an instance has room for `new` beside `kept`, wherever in it those lie."""

    def free(part: int, used: int) -> list[int]:
        return [bits for at in part_starts(total, part) if not (bits := span(at, part)) & used]

    cases = {0}
    for part in kept:
        cases = {used | bits for used in cases for bits in free(part, used)}
    for part in creation_order(new):
        if not cases or not all(free(part, used) for used in cases):
            return False
        cases = {used | free(part, used)[0] for used in cases}
    return True
