"""Chooses where on a GPU to place a set of MIG slices, so as to disturb the GPU least.

The input has sizes and positions but no UUIDs, so a cached answer serves every GPU that is
partitioned in the same way.
"""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from gpuyard.api.mig import Profile
from gpuyard.model import geometry
from gpuyard.model.geometry import Arrangement, Parts, Placed


class ExistingInstance(NamedTuple):
    """A GPU instance that exists, with the sizes of its slices and of those that are in use."""

    profile: str
    start: int
    parts: Parts
    busy: Parts


@lru_cache(maxsize=8192)
def best(
    profiles: tuple[Profile, ...], counts: geometry.Counts, existing: tuple[ExistingInstance, ...]
) -> Arrangement:
    """The best arrangement of the slices in `counts`, which must fit the GPU.

    The best keeps the most busy slices, then the most slices, and then needs the fewest other
    changes. Among equals, it leaves the most space for the largest profiles.
    """
    at = {(each.profile, each.start): each for each in existing}

    def score(arrangement: Arrangement) -> tuple[int, int, int]:
        busy = slices = instances = 0
        for profile, start, parts in arrangement:
            if old := at.get((profile.name, start)):
                kept_busy, kept = survivors(profile.compute_slices, old.parts, old.busy, parts)
                busy, slices = busy + kept_busy, slices + len(kept)
            instances += 1 if old else -1
        return busy, slices, instances

    candidates = geometry.arrangements(profiles, counts)
    scores = [score(each) for each in candidates]
    top = max(scores)
    equals = [each for each, value in zip(candidates, scores, strict=True) if value == top]
    return tuple(sorted(_with_most_space(profiles, equals), key=lambda placed: placed.start))


@cache
def survivors(total: int, old: Parts, busy: Parts, new: Parts) -> tuple[int, Parts]:
    """Which of a GPU instance's slices can stay while its slice sizes go from `old` to `new`.

    Returns the number of busy slices that stay, and the sizes of all slices that stay.
    """
    return max(
        (
            (sum(min(kept.count(part), busy.count(part)) for part in set(kept)), kept)
            for kept in set(geometry.subsets(old)) & set(geometry.subsets(new))
            if geometry.can_add(total, kept, geometry.without(new, kept))
        ),
        key=lambda pair: (pair[0], len(pair[1]), pair[1]),
    )


def _with_most_space(
    profiles: Sequence[Profile], equals: Sequence[Arrangement]
) -> Sequence[Placed]:
    for profile in sorted(profiles, key=lambda p: (p.size, p.compute_slices), reverse=True):
        if len(equals) == 1:
            break
        open_starts = [len(geometry.free_starts(profiles, each, profile)) for each in equals]
        most = max(open_starts)
        equals = [each for each, count in zip(equals, open_starts, strict=True) if count == most]
    return equals[0]
