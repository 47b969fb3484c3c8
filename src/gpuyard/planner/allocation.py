"""Which of the free GPUs a container should get."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from math import comb

# Kubelet admits pods one at a time and waits for this answer. Past this many candidate groups
# (eight GPUs have at most 70) only the greedy ones are compared.
_MOST_GROUPS = 500

Scores = Mapping[frozenset[str], int]


def prefer(free: Sequence[str], required: Sequence[str], size: int, scores: Scores) -> list[str]:
    """The best-connected `size` devices of `free` that include `required`.

    Among equals it takes the group with the weakest ties to the rest, which keeps good groups
    whole for later pods, and then the earliest in `free`.
    """
    others = [id for id in free if id not in required]
    wanted = max(0, min(size - len(required), len(others)))

    def ties(id: str, group: Iterable[str]) -> int:
        return sum(scores.get(frozenset((id, other)), 0) for other in group)

    def grown() -> Iterator[Sequence[str]]:
        for seed in others:
            group = [seed]
            while len(group) < wanted:
                rest = (id for id in others if id not in group)
                group.append(max(rest, key=lambda id: ties(id, (*required, *group))))
            yield group

    to_all = {id: ties(id, others) for id in others}

    def merit(chosen: Sequence[str]) -> tuple[int, int]:
        within = sum(scores.get(frozenset(pair), 0) for pair in combinations(chosen, 2))
        to_required = sum(ties(id, required) for id in chosen)
        return within + to_required, 2 * within - sum(to_all[id] for id in chosen)

    exhaustive = comb(len(others), wanted) <= _MOST_GROUPS
    groups: Iterable[Sequence[str]] = combinations(others, wanted) if exhaustive else grown()
    return [*required, *max(groups, key=merit)]
