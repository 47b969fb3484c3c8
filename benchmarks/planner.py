"""Planning a new layout for eight GPUs, each cut differently and partly in use."""

import random
import time

from benchmarks import report
from gpuyard.api.mig import MigConfig
from gpuyard.model import catalog, geometry
from gpuyard.planner.mig import arrangement
from gpuyard.planner.mig.changes import after, plan

ROUNDS = 200
MEMOS = (
    arrangement.best,
    arrangement.survivors,
    geometry.arrangements,
    geometry.can_add,
    geometry._groupings,
)


def _layout(rng, gpu):
    """Whatever fits of eight profiles drawn at random."""
    counts, taken = {}, []
    for profile in rng.choices(gpu.profiles, [each.max_count for each in gpu.profiles], k=8):
        if starts := geometry.free_starts(gpu.profiles, taken, profile):
            taken.append(geometry.Placed(profile, rng.choice(starts), ()))
            counts[profile.name] = counts.get(profile.name, 0) + 1
    return MigConfig(mig=True, slices=counts)


def _node(rng):
    for index in range(8):
        gpu = catalog.card("h100-80gb", index).gpu
        gpu = after(gpu, plan(gpu, _layout(rng, gpu)))
        busy = {each.uuid for i in gpu.instances for each in i.slices if rng.random() < 0.3}
        yield gpu, _layout(rng, gpu), busy


def _milliseconds(node):
    began = time.perf_counter()
    for gpu, wanted, busy in node:
        plan(gpu, wanted, busy)
    return 1000 * (time.perf_counter() - began)


def measure():
    rng = random.Random(0)
    cold, warm = [], []
    for _ in range(ROUNDS):
        node = list(_node(rng))
        for memo in MEMOS:
            memo.cache_clear()
        cold.append(_milliseconds(node))
        warm.append(_milliseconds(node))
    yield report.median("Planning eight GPUs, nothing remembered", cold, "ms", 10)
    yield report.median("Planning eight GPUs, shapes seen before", warm, "ms")


if __name__ == "__main__":
    report.show(measure())
