"""What a replay came to."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct

from gpuyard.planner.replay.clock import Run

HOUR = 3600
_POINTS = 200


class Waits(Struct, frozen=True, rename="camel"):
    """In seconds, from submission to start."""

    mean: float
    median: float
    p95: float
    longest: float


class Point(Struct, frozen=True, rename="camel"):
    """Means over the stretch that ends at `hour`."""

    hour: float
    gpus_in_use: float
    jobs_waiting: float


class Result(Struct, frozen=True, kw_only=True, rename="camel"):
    """`gpu_hours` counts each card for as long as any job is on it.

    Capacity is stranded while running jobs do not need it and waiting jobs do.
    """

    policy: str
    gpu_hours: float
    stranded_gpu_hours: float
    wait: Waits
    wait_by_request: dict[str, Waits]
    finished_hours: float
    timeline: tuple[Point, ...]


class _Stretch(NamedTuple):
    start: float
    end: float
    cards: int
    jobs_waiting: int
    stranded: float


def measure(
    policy: str, runs: Sequence[Run], requests: dict[int, str], gpus: int, until: float
) -> Result:
    """`requests` has what each line of the trace asks for. The timeline runs to `until`."""
    stretches = list(_stretches(runs, gpus))
    by_request = defaultdict(list)
    for run in sorted(runs, key=lambda run: run.task.gpus):
        by_request[requests[run.task.line]].append(run)
    return Result(
        policy=policy,
        gpu_hours=round(sum(s.cards * (s.end - s.start) for s in stretches) / HOUR, 3),
        stranded_gpu_hours=round(sum(s.stranded * (s.end - s.start) for s in stretches) / HOUR, 3),
        wait=_waits(runs),
        wait_by_request={request: _waits(some) for request, some in by_request.items()},
        finished_hours=round(max(run.end for run in runs) / HOUR, 3),
        timeline=_timeline(stretches, until),
    )


def _waits(runs: Sequence[Run]) -> Waits:
    waits = sorted(run.wait for run in runs)
    p95 = waits[math.ceil(0.95 * len(waits)) - 1]
    figures = statistics.fmean(waits), statistics.median(waits), p95, waits[-1]
    return Waits(*(round(figure, 1) for figure in figures))


def _stretches(runs: Sequence[Run], gpus: int) -> Iterator[_Stretch]:
    """The times during which nothing changes."""
    events = sorted(
        (at, waits, holds, position)
        for position, run in enumerate(runs)
        for at, waits, holds in (
            (run.task.submit, 1, 0),
            (run.grant.start, -1, 1),
            (run.end, 0, -1),
        )
    )
    cards: Counter[tuple[int, int]] = Counter()
    before, in_use, waiting, wanted, needed = 0.0, 0, 0, 0.0, 0.0
    for at, waits, holds, position in events:
        if at > before:
            stranded = max(min(gpus - needed, wanted), 0) if waiting else 0
            yield _Stretch(before, at, in_use, waiting, stranded)
        task, grant = runs[position]
        before, waiting = at, waiting + waits
        wanted, needed = wanted + waits * task.gpus, needed + holds * task.gpus
        for index, _ in grant.devices:
            in_use -= cards[grant.node, index] > 0
            cards[grant.node, index] += holds
            in_use += cards[grant.node, index] > 0


def _timeline(stretches: Sequence[_Stretch], until: float) -> tuple[Point, ...]:
    step = max(until, 1) / _POINTS
    cards, waiting = [0.0] * _POINTS, [0.0] * _POINTS
    for each in stretches:
        for point in range(int(each.start / step), min(int(each.end / step) + 1, _POINTS)):
            part = max(min(each.end / step, point + 1) - max(each.start / step, point), 0)
            cards[point] += each.cards * part
            waiting[point] += each.jobs_waiting * part
    return tuple(
        Point(round((point + 1) * step / HOUR, 4), round(cards[point], 2), round(waiting[point], 2))
        for point in range(_POINTS)
    )
