"""On-demand MIG under churn, and the race that placeholders prevent.

GPUYARD_CHURN_PODS sets the number of pods. The full run has 300.
"""

import os
import random
import re
from collections import Counter

import pytest

from gpuyard.api import names
from gpuyard.kube import kinds
from gpuyard.sandbox.cluster import NodeSpec
from tests.cluster.helpers import GPU, Cluster, eventually, kill, pod
from tests.cluster.withdrawal_race import failures_at_the_instant_of_withdrawal

PODS = int(os.environ.get("GPUYARD_CHURN_PODS", 30))
NODES = ("one", "two")
IN_FLIGHT = 12
SHAPES = {"1g.10gb": 8, "2g.20gb": 4, "3g.40gb": 3, "4g.40gb": 1, "7g.80gb": 1, "": 2}
# Both ends are printed from inside, where the clock is this machine's.
NOW = "cut -d' ' -f1 /proc/uptime"
JOB = f"{NOW}; nvidia-smi -L; sleep 0.5; nvidia-smi -L; {NOW}"
UNPROTECTED = """
from gpuyard.agent import __main__
from gpuyard.agent.deviceplugin import advertised
advertised.AdvertisedDevices._safe_to_withdraw = lambda self, leaving, usage, settled: leaving
__main__.main()
"""

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300 + 3 * PODS)]


@pytest.fixture(scope="module")
def running(start_sandbox):
    nodes = (
        NodeSpec(name, "h100-80gb:2", labels={names.LAYOUT_LABEL: "on-demand"}) for name in NODES
    )
    with start_sandbox(*nodes) as sandbox, Cluster(sandbox) as cluster:
        yield cluster


@pytest.fixture
def cluster(running):
    yield running
    running.clear()


def disturbances(rng):
    """Each kind in turn, in an order that changes."""
    while True:
        for what in rng.sample(["agent", "nvml", "controller"], 3):
            yield rng.choice(NODES), what


def disturb(cluster, node, what):
    agent = eventually(lambda: cluster.agent(node))
    if what == "agent":
        cluster.api("delete", kinds.POD, agent["metadata"]["name"], namespace=names.NAMESPACE)
    elif what == "nvml":
        kill(cluster.processes(node, "gpuyard.host.nvml.worker"))
    else:
        selector = f"app.kubernetes.io/name={names.CONTROLLER}"
        for each in cluster.api("list", kinds.POD, dict, labels=selector):
            kill(cluster.processes_of(each, "gpuyard.controller"))
            # A new pod, because kubelet would restart this one ever more slowly.
            cluster.api("delete", kinds.POD, each["metadata"]["name"], namespace=names.NAMESPACE)
    return what


def use_of(cluster, name):
    """(card, slice or None, start, end, pod), from what the pod itself saw."""
    log = cluster.sandbox.kubectl("logs", name).stdout
    start, *listed, end = log.splitlines()
    assert listed[: len(listed) // 2] == listed[len(listed) // 2 :], "its device changed under it"
    (card,) = set(re.findall(r"GPU-[\w-]+", log))
    part = next(iter(re.findall(r"MIG-[\w-]+", log)), None)
    return card, part, float(start), float(end), name


@pytest.mark.parametrize("disturbed", [False, True], ids=["calm", "disturbed"])
def test_short_pods_of_every_shape_all_succeed_and_never_share_a_slice(cluster, disturbed):
    rng = random.Random(7)
    shapes = rng.choices(list(SHAPES), SHAPES.values(), k=PODS)
    waiting, uses, done, trouble = {}, [], Counter(), disturbances(rng)
    while len(uses) < PODS:
        while shapes and len(waiting) < IN_FLIGHT:
            shape = shapes.pop()
            resource = f"nvidia.com/mig-{shape}" if shape else GPU
            waiting[cluster.create(pod(None, JOB, resource=resource))] = shape

        def ended():
            found = cluster.api("list", kinds.POD, dict, namespace="default")
            failed = [each["status"] for each in found if each["status"]["phase"] == "Failed"]
            if failed:
                pytest.fail(f"a pod failed: {failed[0]}")
            over = (e["metadata"]["name"] for e in found if e["status"]["phase"] == "Succeeded")
            return [name for name in over if name in waiting]

        for name in eventually(ended, seconds=120, every=0.25):
            uses.append(use_of(cluster, name))
            assert bool(uses[-1][1]) == bool(waiting.pop(name))
            cluster.delete(name)
            if disturbed and len(uses) % 6 == 3:
                done[disturb(cluster, *next(trouble))] += 1

    for at, (card, part, start, end, name) in enumerate(uses):
        for other_card, other_part, other_start, other_end, other in uses[:at]:
            same = card == other_card and (part == other_part or not (part and other_part))
            assert not (same and start < other_end and other_start < end), (
                f"{name} had {part or card} while {other} had {other_part or other_card}"
            )
    eventually(lambda: not cluster.placeholders())
    print(f"\n{PODS} pods succeeded, through {dict(done)}")


def test_pods_aimed_at_a_withdrawal_fail_with_the_protection_off(cluster):
    """Shows that the same attempts in test_on_demand.py do reach the race."""
    cluster.set_layout("one", "all-disabled")
    cluster.run_agents_as(UNPROTECTED, "one")
    assert failures_at_the_instant_of_withdrawal(cluster, "one", 4) == ["UnexpectedAdmissionError"]
