"""Choosing, of all the ways to place some slices, the one that disturbs a card least.

It sees shapes and no identities, so one answer serves every card that is cut alike.
"""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from gpuyard.api.mig import Profile
from gpuyard.model import geometry
from gpuyard.model.geometry import Arrangement, Parts, Placed


class ExistingInstance(NamedTuple):
    """A GPU instance that exists. `busy` are those of its parts that are in use."""

    profile: str
    start: int
    parts: Parts
    busy: Parts


@lru_cache(maxsize=8192)
def best(
    profiles: tuple[Profile, ...], counts: geometry.Counts, standing: tuple[ExistingInstance, ...]
) -> Arrangement:
    """It spares the most busy slices, then the most slices, then needs the fewest other changes.

    Among equals it leaves room for the largest profiles. `counts` must fit the card.
    """
    at = {(each.profile, each.start): each for each in standing}

    def merit(arrangement: Arrangement) -> tuple[int, int, int]:
        busy = slices = instances = 0
        for profile, start, parts in arrangement:
            if old := at.get((profile.name, start)):
                spared, kept = survivors(profile.compute_slices, old.parts, old.busy, parts)
                busy, slices = busy + spared, slices + len(kept)
            instances += 1 if old else -1
        return busy, slices, instances

    candidates = geometry.arrangements(profiles, counts)
    merits = [merit(each) for each in candidates]
    top = max(merits)
    equals = [each for each, value in zip(candidates, merits, strict=True) if value == top]
    return tuple(sorted(_roomiest(profiles, equals), key=lambda placed: placed.start))


@cache
def survivors(total: int, old: Parts, busy: Parts, new: Parts) -> tuple[int, Parts]:
    """How many busy parts, and which parts in all, can stay as an instance goes to `new`."""
    return max(
        (
            (sum(min(kept.count(part), busy.count(part)) for part in set(kept)), kept)
            for kept in set(geometry.subsets(old)) & set(geometry.subsets(new))
            if geometry.can_add(total, kept, geometry.without(new, kept))
        ),
        key=lambda pair: (pair[0], len(pair[1]), pair[1]),
    )


def _roomiest(profiles: Sequence[Profile], equals: Sequence[Arrangement]) -> Sequence[Placed]:
    for profile in sorted(profiles, key=lambda p: (p.size, p.compute_slices), reverse=True):
        if len(equals) == 1:
            break
        rooms = [len(geometry.free_starts(profiles, each, profile)) for each in equals]
        most = max(rooms)
        equals = [each for each, room in zip(equals, rooms, strict=True) if room == most]
    return equals[0]
