"""Slices on demand: one planning pass, its quality, and pod created to Running (needs root)."""

import argparse
import random
import time

from msgspec.structs import replace

from benchmarks.agent import cluster_of
from benchmarks.report import Figure, median, show
from gpuyard.api import names
from gpuyard.kube import kinds
from gpuyard.model.pods import NODE_NAME, Requirement, Taint, Toleration
from gpuyard.planner.scheduling import plan
from gpuyard.sandbox.cluster import NodeSpec
from tests.cluster import helpers
from tests.unit.planner.scheduling import builders, exact

NODES, PODS = 5000, 1000


def large_cluster(held):
    """Eight H100s to a node. Pods differ in size, CPU, priority, age, selectors and affinity."""
    chance = random.Random(0)
    cards = [builders.random_card(chance, held=held) for _ in range(4000)]
    hosts = [
        builders.node_with(
            *chance.sample(cards, 8),
            name=f"node-{n}",
            labels={"zone": f"zone-{n % 3}", "team": f"team-{n % 20}"},
            taints=(Taint("spot"),) if n % 5 == 0 else (),
            free={"cpu": chance.randrange(64_000), "memory": chance.randrange(2**39)},
        )
        for n in range(NODES)
    ]
    pods = []
    for n in range(PODS):
        devices = [chance.choice(list(exact.SIZES))] * chance.choice((1,) * 17 + (2, 4, 8))
        pod = builders.pod(
            *devices,
            key=f"pod-{n}",
            asks={"cpu": chance.randrange(1, 32_000), "memory": chance.randrange(1, 2**37)},
            priority=chance.choice((0, 0, 100)),
            created=builders.NOW - chance.uniform(0, 120),
            node_selector=chance.choice(
                ({}, {"zone": f"zone-{n % 3}"}, {"team": f"team-{n % 20}"})
            ),
            tolerations=chance.choice(((), (Toleration("spot", "Exists"),))),
        )
        elsewhere = Requirement(NODE_NAME, "NotIn", (f"node-{n}",))
        pods.append(replace(pod, node_affinity=((elsewhere,),)) if n % 4 == 0 else pod)
    return pods, hosts


def planning(what, held, runs):
    pods, hosts = large_cluster(held)
    times = []
    for _ in range(runs):
        before = time.perf_counter()
        result = plan(pods, hosts, builders.NOW)
        times.append(time.perf_counter() - before)
    figure = median(f"Plan {NODES} nodes, {PODS} pods, {what}", times, "s", 1)
    outcome = (
        f"{len(result.needs_partitioning)} need a slice, {len(result.unschedulable)} do not fit"
    )
    return figure._replace(detail=f"{figure.detail}; {outcome}")


def shortfall():
    snapshots = [exact.snapshot(seed) for seed in range(200)]
    pairs = [(exact.planned(each), exact.optimum(each)) for each in snapshots]
    placed, possible = map(sum, zip(*pairs, strict=True))
    worst = min(ours / best for ours, best in pairs if best)
    detail = f"200 snapshots; {sum(a == b for a, b in pairs)} optimal, the worst at {worst:.0%}"
    return Figure("Capacity placed, short of HiGHS", 100 - 100 * placed / possible, "%", 2, detail)


def created_to_running(cluster, profile):
    before = time.monotonic()
    name = cluster.create(helpers.pod("gpu", resource=builders.resource(profile)))
    helpers.eventually(lambda: cluster.pod(name)["status"]["phase"] == "Running", every=0.02)
    took = time.monotonic() - before
    assert helpers.eventually(lambda: cluster.events(name, "Slicing"))
    return name, took


def cutting(runs):
    with cluster_of(NodeSpec("gpu", "h100-80gb:1")) as cluster:
        label = {"metadata": {"labels": {names.LAYOUT_LABEL: "on-demand"}}}
        cluster.api("patch", kinds.NODE, "gpu", label)
        created_to_running(cluster, "3g.40gb")
        fresh, merged = [], []
        for _ in range(runs):
            # The first takes the place of what the last round left free. The second fits beside it.
            first, took = created_to_running(cluster, "2g.20gb")
            merged.append(took)
            second, took = created_to_running(cluster, "1g.20gb")
            fresh.append(took)
            end(cluster, first, second)
            large, took = created_to_running(cluster, "4g.40gb")
            merged.append(took)
            end(cluster, large)
    yield median("Pod to Running, cut from free room", fresh, "s", 3)
    yield median("Pod to Running, free slices recut", merged[1:], "s", 3)


def end(cluster, *pods):
    for name in pods:
        cluster.delete(name)
    helpers.eventually(lambda: not any(map(cluster.pod, pods)))


def measure(runs=9, sandbox=True):
    yield planning("part used", 0.6, runs)
    yield planning("nearly full", 0.999, runs)
    yield shortfall()
    if sandbox:
        yield from cutting(runs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--sandbox", action=argparse.BooleanOptionalAction, default=True)
    show(measure(**vars(parser.parse_args())))
