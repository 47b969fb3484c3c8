"""A pool whose cloud fails or hangs is reported, and stops no other pool."""

import asyncio

import pytest

from gpuyard.clouds.provider import Cause, CloudError
from gpuyard.kube import kinds
from tests.unit.controller.autoscaler.simulation import HANG


@pytest.mark.parametrize(
    ("method", "fault", "reason"),
    [
        ("groups", KeyError("secret"), "CloudError"),
        ("shape", asyncio.CancelledError(), "CloudError"),
        ("groups", SystemExit(1), "CloudError"),
        ("groups", HANG, "CloudBusy"),
    ],
)
async def test_other_pools_scale_up_and_down_beside_one_that_cannot_be_read(
    sim, method, fault, reason
):
    sim.add_pool("broken", priority=9).faults[method] = fault
    healthy = sim.add_pool("healthy", min=1)
    async with sim:
        sim.add_gpu_pod("a")
        sim.add_gpu_pod("b")
        await sim.ready_nodes("healthy", 2)
        assert sim.reason("broken", "Ready") == reason
        assert "secret" not in await sim.event(reason, "broken")
        sim.api.delete(kinds.POD, "a")
        sim.api.delete(kinds.POD, "b")
        await sim.until(lambda: healthy.sizes == [1])


async def test_more_hung_pools_than_there_are_workers_stop_no_other_pool(sim):
    for number in range(20):
        sim.add_pool(f"hung{number}").faults["groups"] = HANG
    sim.add_pool("last", min=1)
    async with sim:
        await sim.ready_nodes("last")
        assert sim.clock.elapsed < 30


@pytest.mark.parametrize("fault", [HANG, KeyError("x"), CloudError(Cause.DENIED, "No.")])
async def test_a_pod_gets_another_pools_node_when_a_scale_up_fails_or_hangs(sim, fault):
    sim.add_pool("first", priority=9, bootTimeout="1h").faults["grow"] = fault
    sim.add_pool("second")
    async with sim:
        sim.add_gpu_pod("p")
        assert await sim.scheduled("p") == "second-1"


async def test_a_pod_does_not_wait_for_ever_for_a_machine_of_a_pool_that_has_broken(sim):
    first = sim.add_pool("first", priority=9)
    first.boot = "never-joins"
    sim.add_pool("second")
    async with sim:
        sim.add_gpu_pod("p")
        await sim.until(lambda: first.machines)
        await asyncio.sleep(5)
        first.faults["groups"] = CloudError(Cause.DENIED, "No.")
        assert await sim.scheduled("p") == "second-1"


async def test_hung_deletions_hold_up_no_other_pools_scale_down(sim):
    sim.add_pool("hung", min=5).faults["remove"] = HANG
    healthy = sim.add_pool("healthy", min=1)
    async with sim:
        await sim.ready_nodes("hung", 5)
        sim.edit_pool("hung", min=0)
        await sim.until(lambda: sim.clouds["hung"].count("remove"))
        sim.edit_pool("healthy", min=0)
        await sim.until(lambda: healthy.sizes == [0], timeout=30)


async def test_a_failed_read_backs_off_however_often_the_pool_changes_and_then_recovers(sim):
    cloud = sim.add_pool("p")
    cloud.faults["groups"] = CloudError(Cause.DENIED, "No.")
    async with sim:
        await asyncio.sleep(60)
        before = cloud.count("groups")
        for priority in range(20):
            sim.edit_pool("p", priority=priority)
            await asyncio.sleep(0.5)
        assert cloud.count("groups") <= before + 1
        assert sim.reason("p", "Ready") == "AccessDenied"
        cloud.faults.clear()
        await sim.until(lambda: sim.reason("p", "Ready") == "Scaled", timeout=35)


async def test_a_cloud_that_stays_busy_makes_the_pool_not_ready_after_two_minutes(sim):
    cloud = sim.add_pool("p")
    async with sim:
        await sim.until(lambda: sim.reason("p", "Ready") == "Scaled")
        cloud.faults["groups"] = CloudError(Cause.BUSY, "Throttled.")
        await asyncio.sleep(115)
        assert sim.reason("p", "Ready") == "Scaled"
        assert "Throttled." in await sim.event("CloudBusy", "p")
        assert sim.clock.elapsed < 155
