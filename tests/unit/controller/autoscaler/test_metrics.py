"""The controller's metrics for pools, pending pods and agents."""

import asyncio

import pytest

from gpuyard.api import names
from gpuyard.clouds.provider import Cause, CloudError
from gpuyard.kube import kinds
from tests.exposition import scrape_this_process as scrape
from tests.memory import builders

CANNOT_PULL = {"name": "main", "ready": False, "state": {"waiting": {"reason": "ErrImagePull"}}}


def sizes(pool):
    counts = ("nodes", "ready_nodes", "arriving_nodes", "min_nodes", "max_nodes")
    page = scrape()
    return [page.by("pool", f"gpuyard_pool_{count}").get(pool) for count in counts]


def waiting(pool):
    return scrape().by("reason", "gpuyard_pool_waiting_pods", pool=pool)


def pool_series():
    return [each for each in scrape().samples if each.name.startswith("gpuyard_pool_")]


async def test_pods_wait_for_an_arriving_node_and_then_for_a_full_pool(sim):
    sim.add_pool("p", min=1, max=2)
    async with sim:
        await sim.ready_nodes("p")
        assert sizes("p") == [1, 1, 0, 1, 2]
        for number in range(4):
            sim.add_gpu_pod(f"tenant-{number}")
        await sim.until(lambda: waiting("p") == {"NodeArriving": 1, "PoolFull": 2})
        assert sizes("p") == [2, 1, 1, 1, 2]
        assert [word for word in ("tenant", "default") if word in str(pool_series())] == []
        await sim.until(lambda: waiting("p") == {"PoolFull": 2})
        assert scrape().values("gpuyard_pending_gpu_pods") == [2]
        for number in range(4):
            sim.api.delete(kinds.POD, f"tenant-{number}")
        await sim.until(lambda: not waiting("p"), timeout=10)


async def test_a_pod_counts_once_for_each_pool_that_fits_it(sim):
    sim.add_pool("full", min=1, max=1, priority=9, labels={"fits": "yes"})
    sold_out = sim.add_pool("sold-out", zones="ab", labels={"fits": "yes"})
    sold_out.shortages = {"sold-out-a": Cause.STOCK_OUT, "sold-out-b": Cause.STOCK_OUT}
    sim.add_pool("unfit")
    async with sim:
        await sim.ready_nodes("full")
        for name in "ab":
            sim.add_gpu_pod(name, nodeSelector={"fits": "yes"})
        await sim.until(lambda: waiting("sold-out") == {"PoolBackedOff": 1})
        assert (waiting("full"), waiting("unfit")) == ({"PoolFull": 1}, {})


async def test_a_backoff_has_its_cause_and_ends_on_time(sim):
    sim.add_pool("p", zones="ab", max=1).shortages = {"p-a": Cause.STOCK_OUT}
    async with sim:
        sim.add_gpu_pod("first")
        await sim.scheduled("first")
        (backoff,) = scrape().find("gpuyard_pool_backoff")
        assert backoff.labels == {"pool": "p", "group": "p-a", "cause": "OutOfStock"}
        sim.add_gpu_pod("second")
        assert await sim.until(lambda: waiting("p")) == {"PoolFull": 1}
        await asyncio.sleep(300)
        assert not scrape().find("gpuyard_pool_backoff")


async def test_a_pool_is_stopped_until_it_is_retried(sim):
    cloud = sim.add_pool("p", min=1, bootTimeout="20s")
    cloud.boot = "DriverMissing"
    async with sim:
        stopped = await sim.until(lambda: scrape().by("reason", "gpuyard_pool_stopped"))
        assert (stopped, sim.status("p").failed_boots) == ({"PoolStopped": 1}, 3)
        cloud.boot = "ok"
        sim.edit_pool("p", retry=1)
        await sim.until(lambda: not scrape().find("gpuyard_pool_stopped"), timeout=5)


async def test_series_go_with_their_pool_and_with_the_leader(sim):
    sim.add_pool("denied").faults["groups"] = CloudError(Cause.DENIED, "No.")
    sim.add_pool("gone").shortages = {"gone": Cause.QUOTA}
    assert not pool_series()
    async with sim:
        sim.add_gpu_pod("pod")
        await sim.until(lambda: "PoolBackedOff" in waiting("gone"))
        assert scrape().by("reason", "gpuyard_pool_not_ready") == {"AccessDenied": 1}
        sim.api.delete(kinds.GPU_POOL, "gone")
        await asyncio.sleep(0.01)
        assert {each.labels["pool"] for each in pool_series()} == {"denied"}
    assert not pool_series()
    assert not scrape().find("gpuyard_pending_gpu_pods")


@pytest.mark.parametrize(
    ("objects", "expected"),
    [
        pytest.param(builders.gpu_machine("a"), [1], id="running"),
        pytest.param(builders.gpu_machine("a")[:2], [0], id="gone"),
        pytest.param(builders.gpu_machine("a", ready=False), [], id="the node is down"),
        pytest.param(
            [builders.node("a"), builders.gpu_node("a", patch={"status": {"gpus": None}})],
            [],
            id="the node has no GPU",
        ),
        pytest.param(
            [
                builders.node("a"),
                builders.agent_pod(
                    "a", patch={"status": {"containerStatuses": [CANNOT_PULL], "conditions": None}}
                ),
            ],
            [0],
            id="never started",
        ),
    ],
)
async def test_an_agent_is_reported_where_one_should_run(sim, objects, expected):
    sim.api.add(*objects)
    async with sim:
        await asyncio.sleep(5)
        assert scrape().values("gpuyard_agent_running") == expected


async def test_an_image_that_does_not_start_stops_every_pool(sim):
    broken = {"status": {"containerStatuses": [CANNOT_PULL], "conditions": None}}
    agent = builders.agent_pod("system", patch=broken)
    daemon_set = {
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": {"name": names.AGENT, "namespace": names.NAMESPACE},
        "spec": {"template": {"spec": agent["spec"]}},
    }
    sim.api.add(agent, daemon_set)
    sim.add_pool("p")
    async with sim:
        stopped = await sim.until(lambda: scrape().by("reason", "gpuyard_pool_stopped"), timeout=10)
        assert stopped == {"AgentImageBroken": 1}
