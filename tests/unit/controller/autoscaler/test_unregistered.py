"""Machines that have no Node."""

import asyncio
import itertools

import pytest

from gpuyard.api import names
from gpuyard.kube import kinds
from tests.memory import builders


async def test_a_machine_that_joined_unseen_by_the_node_cache_is_not_deleted(sim):
    cloud = sim.add_pool("p")
    async with sim:
        await sim.until(lambda: sim.reason("p", "Ready"))
        with sim.api.stalled_watches(kinds.NODE):
            sim.edit_pool("p", min=1)
            await asyncio.sleep(200)
        assert (cloud.count("remove"), sim.status("p").failed_boots) == (0, 0)
        assert await sim.ready_nodes("p") == ["p-1"]
    assert not sim.api.events("NeverJoined")


async def test_no_machine_is_deleted_while_nodes_cannot_be_listed(sim):
    cloud = sim.add_pool("p", min=1)
    cloud.boot = "never-joins"
    async with sim:
        await sim.until(lambda: cloud.machines)
        with sim.api.fail(429, "list", kinds.NODE):
            await asyncio.sleep(200)
        assert cloud.machines == ["p-1"]
        await sim.until(lambda: "p-1" not in cloud.machines)


async def test_machines_that_lose_their_nodes_together_are_deleted_a_few_at_a_time(sim):
    cloud = sim.add_pool("p", min=10, max=10, idleTimeout="1h")
    async with sim:
        for node in await sim.ready_nodes("p", 10):
            sim.api.delete(kinds.NODE, node)
        sim.edit_pool("p", min=0)
        sizes = []
        while cloud.machines:
            await sim.until(lambda: len(cloud.machines) < min(sizes, default=10))
            await asyncio.sleep(50)
            sizes.append(len(cloud.machines))
    assert [a - b for a, b in itertools.pairwise([10, *sizes])][:2] == [2, 2]
    assert len(sim.api.events("NodeLost")) == 10
    assert sim.status("p").failed_boots == 0


@pytest.mark.parametrize(
    "node",
    [
        builders.node("other", labels={names.POOL_LABEL: "p"}),
        builders.node("p-1"),
        builders.node("other", patch={"spec": {"providerID": "elsewhere://zone/p-1"}}),
    ],
    ids=["label", "name", "instance"],
)
async def test_a_machine_stays_if_a_node_with_another_provider_id_may_be_its_own(sim, node):
    cloud = sim.add_pool("p", min=1)
    cloud.boot = "never-joins"
    sim.api.add(node)
    async with sim:
        assert f"node {node['metadata']['name']}" in await sim.event("NeverJoined", "p")
        await asyncio.sleep(60)
    assert cloud.machines == ["p-1"]
