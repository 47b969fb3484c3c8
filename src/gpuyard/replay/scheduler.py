"""The virtual clock, and the scheduler's part: by priority, then age, passing what cannot fit."""

import math
from bisect import insort
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from heapq import heappop, heappush
from typing import NamedTuple

from gpuyard.replay.sizes import DeviceSize


class Request(NamedTuple):
    size: DeviceSize
    devices: int


class Task(NamedTuple):
    """A job as the cluster sees it, in the order of the scheduler's queue.

    `gpus` is what the trace says that it needs, which is at most what it asks for.
    """

    negated_priority: int
    submit: float
    line: int
    duration: float
    gpus: float
    request: Request


class Placement(NamedTuple):
    """`devices` are the GPU's index and the UUID of each. They can be used from `start`."""

    node: int
    start: float
    devices: tuple[tuple[int, str], ...] = ()


class Run(NamedTuple):
    task: Task
    placement: Placement

    @property
    def wait(self) -> float:
        return self.placement.start - self.task.submit

    @property
    def end(self) -> float:
        return self.placement.start + self.task.duration


Queues = Mapping[Request, Sequence[Task]]


class SimulatedCluster:
    """The nodes. One that never reshapes needs only `take` and `release`."""

    def place(self, request: Request, now: float) -> Placement | None:
        raise NotImplementedError

    def release(self, run: Run) -> None:
        raise NotImplementedError

    def reconcile(self, waiting: Queues, now: float) -> float:
        """Returns when to be called again at the latest, which is `now` if it made devices."""
        return math.inf


def replay(
    tasks: Sequence[Task], cluster: SimulatedCluster, started: Callable[[], None] = lambda: None
) -> list[Run]:
    """Runs every task to its end. Each must fit on a node with nothing else on it."""
    coming = deque(sorted(tasks, key=lambda task: task.submit))
    waiting: defaultdict[Request, list[Task]] = defaultdict(list)
    ending: list[tuple[float, Run]] = []
    runs: list[Run] = []
    wake = math.inf
    while len(runs) < len(tasks) or ending:
        now = min(coming[0].submit if coming else wake, ending[0][0] if ending else wake, wake)
        assert now < math.inf, "a task waits on an idle cluster"
        while ending and ending[0][0] <= now:
            cluster.release(heappop(ending)[1])
        while coming and coming[0].submit <= now:
            insort(waiting[coming[0].request], coming.popleft())
        for run in _schedule(waiting, cluster, now):
            heappush(ending, (run.end, run))
            runs.append(run)
            started()
        wake = cluster.reconcile(waiting, now)
    return runs


def _schedule(
    waiting: dict[Request, list[Task]], cluster: SimulatedCluster, now: float
) -> Iterator[Run]:
    heads = sorted(queue[0] for queue in waiting.values() if queue)
    while heads:
        task = heads.pop(0)
        if placement := cluster.place(task.request, now):
            queue = waiting[task.request]
            yield Run(queue.pop(0), placement)
            if queue:
                insort(heads, queue[0])
