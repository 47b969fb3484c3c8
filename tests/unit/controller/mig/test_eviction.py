"""`mig.evict`: which pods are evicted for a layout, and on how many nodes at once."""

import asyncio

import pytest

from gpuyard.api import names
from gpuyard.api.disruption import Reason
from gpuyard.controller.mig.eviction import MigEvictionController
from gpuyard.kube import kinds
from tests.memory import builders
from tests.memory.tasks import until
from tests.unit.controller.disruption.rig import evictions, holds, leader, taints

GPU = {names.GPU_RESOURCE: 1}
LAYOUT = "all-balanced"


@pytest.fixture
def term(api_server, virtual_clock):
    api_server.pod_shutdown_seconds = 1
    api_server.add(builders.gpu_policy("all", mig={"layout": LAYOUT, "evict": True}))
    for name in "ab":
        api_server.add(*builders.gpu_machine(name), builders.pod(f"job-{name}", GPU, node=name))
    return lambda: leader(api_server, virtual_clock, MigEvictionController)


def report(api_server, node, *pods, state="pending", name=LAYOUT, generation=None):
    current = api_server.get(kinds.GPU_POLICY, "all")["metadata"]["generation"]
    status = {
        "policy": {"name": "all", "generation": generation or current},
        "layout": {"name": name, "state": state, "blockedBy": [f"default/{pod}" for pod in pods]},
    }
    api_server.patch(kinds.GPU_NODE, node, {"status": status})


async def test_only_the_nodes_own_gpu_pods_are_evicted_whatever_the_agent_names(api_server, term):
    api_server.add(
        builders.pod("cpu", node="a"),
        builders.pod("daemon", GPU, node="a", owner="DaemonSet"),
        builders.pod("done", GPU, node="a", patch={"status": {"phase": "Succeeded"}}),
        builders.pod("unnamed", GPU, node="a"),
    )
    report(api_server, "a", "cpu", "daemon", "done", "job-a", "job-b", "gone")
    async with term():
        await asyncio.sleep(60)
    assert evictions(api_server) == {"job-a"}
    assert LAYOUT in api_server.events("Evicted", about="job-a")[0]["message"]
    assert not taints(api_server, "a")


@pytest.mark.parametrize(
    ("mig", "reported"),
    [
        ({"evict": False}, {}),
        ({"layout": "on-demand"}, {"name": "on-demand"}),
        ({}, {"name": "all-1g.10gb"}),
        ({}, {"state": "failed"}),
        ({"strategy": "single"}, {"generation": 1}),
    ],
)
async def test_eviction_needs_the_policys_consent_and_a_current_report(
    api_server, term, mig, reported
):
    api_server.patch(kinds.GPU_POLICY, "all", {"spec": {"mig": mig}})
    report(api_server, "a", "job-a", **reported)
    async with term():
        await asyncio.sleep(60)
    assert (evictions(api_server), holds(api_server)) == (set(), {})


async def test_a_disruption_budget_is_retried_and_a_pod_of_the_same_name_is_spared(
    api_server, term
):
    api_server.add(builders.pod("guarded", GPU, node="a", labels={"app": "x"}))
    api_server.add(builders.disruption_budget("x", {"app": "x"}))
    report(api_server, "a", "job-a", "guarded")
    async with term():
        await until(lambda: api_server.events("EvictionRefused", about="guarded"))
        await until(lambda: not api_server.get(kinds.POD, "job-a"))
        api_server.add(builders.pod("job-a", GPU, node="a"))
        api_server.delete(kinds.DISRUPTION_BUDGET, "x")
        await until(lambda: not api_server.get(kinds.POD, "guarded"))
        await asyncio.sleep(60)
    assert api_server.get(kinds.POD, "job-a")


@pytest.mark.parametrize("end", ["success", "consent withdrawn"])
async def test_the_next_node_waits_until_the_first_has_its_layout(api_server, term, end):
    report(api_server, "a", "job-a")
    async with term():
        await until(lambda: not api_server.get(kinds.POD, "job-a"))
        report(api_server, "b", "job-b")
        report(api_server, "a")
        await asyncio.sleep(60)
    report(api_server, "a", state="failed")
    async with term():
        await asyncio.sleep(60)
        assert (evictions(api_server), holds(api_server)) == ({"job-a"}, {"a": {Reason.MIG_LAYOUT}})
        if end == "success":
            report(api_server, "a", state="success")
            await until(lambda: holds(api_server) == {"b": {Reason.MIG_LAYOUT}})
            await until(lambda: evictions(api_server) == {"job-a", "job-b"})
        else:
            api_server.patch(kinds.GPU_POLICY, "all", {"spec": {"mig": {"evict": False}}})
            await until(lambda: not holds(api_server))
            assert evictions(api_server) == {"job-a"}
