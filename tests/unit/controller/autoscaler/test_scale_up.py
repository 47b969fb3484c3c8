"""Scale-up and node initialization through the real loops."""

import asyncio
import threading

from gpuyard.api import names
from gpuyard.clouds.provider import Cause
from gpuyard.kube import kinds
from gpuyard.planner.scheduling.filters import Filters
from tests.memory import builders
from tests.unit.controller.autoscaler.simulation import GPU


async def joined(sim, node):
    await sim.until(lambda: sim.api.get(kinds.NODE, node))
    return node


async def test_pods_that_come_together_get_one_scale_up_and_the_shape_is_measured(sim):
    cloud = sim.add_pool("p")
    async with sim:
        await sim.until(lambda: sim.status("p").offer == {GPU: 1})
        for name in "abc":
            sim.add_gpu_pod(name)
            await asyncio.sleep(0.2)
        assert len({await sim.scheduled(name) for name in "abc"}) == 3
        await sim.ready_nodes("p", 3)
    assert (cloud.count("grow"), cloud.sizes, sim.status("p").arriving) == (1, [3], 0)
    assert sim.status("p").shape.allocatable["cpu"] == 64_000
    assert len(sim.api.events("Buying", about="a")) == 1


async def test_a_slow_driver_and_a_new_controller_add_no_second_node(sim):
    cloud = sim.add_pool("p", bootTimeout="15m")
    cloud.boot = "DriverMissing"
    sim.add_gpu_pod("pod")
    async with sim:
        node = await joined(sim, "p-1")
        await asyncio.sleep(20)
    async with sim:
        await asyncio.sleep(20)
        assert names.STARTUP_TAINT in sim.taints(node)
        cloud.install_driver(node)
        assert await sim.scheduled("pod") == node
    assert cloud.sizes == [1]


async def test_a_stock_out_moves_on_to_the_next_zone_and_a_quota_to_the_next_pool(sim):
    best = sim.add_pool("best", zones="abc", priority=9)
    best.shortages = {"best-a": Cause.STOCK_OUT, "best-b": Cause.QUOTA}
    sim.add_pool("spare", max=1)
    async with sim:
        sim.add_gpu_pod("first")
        assert await sim.scheduled("first") == "spare-1"
        assert "OutOfStock" in await sim.event("PoolBackedOff", "first")
        assert sim.reason("best", "CanGrow") == "PoolBackedOff"
        assert [group.reason for group in sim.status("best").groups[1:]] == ["QuotaExceeded"] * 2
        assert best.sizes == [0, 0, 0]

        sim.add_gpu_pod("second")
        assert "Simulated QuotaExceeded" in await sim.event("PoolBackedOff", "second")
        best.shortages.clear()
        sim.edit_pool("best", retry=1)
        assert await sim.scheduled("second") == "best-a-1"


async def test_machines_that_get_no_gpus_are_replaced_twice_and_no_more(sim):
    cloud = sim.add_pool("p", max=1, bootTimeout="20s")
    cloud.boot = "DriverMissing"
    async with sim:
        sim.add_gpu_pod("pod")
        await joined(sim, "p-1")
        cloud.boot = "never-joins"
        assert "DriverMissing" in await sim.event("GpusNeverCame", "p")
        assert "p-3" in await sim.event("PoolStopped", "pod")
        await asyncio.sleep(30)
    assert (sim.reason("p", "CanGrow"), sim.status("p").failed_boots) == ("PoolStopped", 3)
    assert (len(sim.api.events("NeverJoined")), cloud.count("grow"), cloud.sizes) == (2, 3, [0])


async def test_an_image_whose_module_and_libraries_differ_stops_the_pool_at_once(sim):
    cloud = sim.add_pool("p")
    cloud.boot = "DriverMismatch"
    async with sim:
        sim.add_gpu_pod("pod")
        assert "DriverMismatch" in await sim.event("PoolStopped", "pod")
        await sim.until(lambda: "p-1" in sim.status("p").kept)
        assert sim.clock.elapsed < 30
        await sim.until(lambda: not cloud.machines)
        assert sim.clock.elapsed > 60
    assert cloud.count("grow") == 1


async def test_a_node_that_is_cordoned_as_it_joins_does_not_exclude_its_group(sim):
    cloud = sim.add_pool("p")
    cloud.boot = "DriverMissing"
    async with sim:
        sim.add_gpu_pod("pod")
        node = await joined(sim, "p-1")
        sim.api.patch(kinds.NODE, node, {"spec": {"unschedulable": True}})
        cloud.boot = "ok"
        cloud.install_driver(node)
        assert await sim.scheduled("pod") == "p-2"
    assert not sim.api.events("NoPool")


async def test_a_pod_that_its_new_node_repels_causes_no_second_scale_up(sim):
    cloud = sim.add_pool("p")
    cloud.boot = "DriverMissing"
    async with sim:
        sim.add_gpu_pod("pod")
        node = await joined(sim, "p-1")
        taints = [{"key": key, "effect": "NoSchedule"} for key in (names.STARTUP_TAINT, "new")]
        sim.api.patch(kinds.NODE, node, {"spec": {"taints": taints}})
        cloud.install_driver(node)
        assert "pool p" in await sim.event("NoPool", "pod")
        await sim.event("Removed", "p")
        await asyncio.sleep(20)
    assert (cloud.count("grow"), cloud.sizes) == (1, [0])


async def test_a_pod_that_the_scheduler_keeps_off_an_empty_node_causes_no_second_scale_up(sim):
    cloud = sim.add_pool("p")
    async with sim:
        sim.add_gpu_pod("pod", affinity={"podAffinity": {}})
        await sim.event("SchedulerRefused", "pod")
        await sim.event("NoPool", "pod")
        await sim.event("Removed", "p")
        await asyncio.sleep(20)
    assert (cloud.count("grow"), cloud.sizes) == (1, [0])


async def test_the_startup_taint_is_lifted_from_a_node_of_no_pool(sim):
    taint = {"key": names.STARTUP_TAINT, "effect": "NoSchedule"}
    sim.api.add(*builders.gpu_machine("orphan", "l4", taints=[taint]))
    async with sim:
        await sim.until(lambda: not sim.taints("orphan"))


async def test_no_planning_runs_on_the_event_loop(sim, monkeypatch):
    threads, build_filters = set(), Filters.__init__

    def record_thread(*arguments):
        threads.add(threading.current_thread())
        build_filters(*arguments)

    monkeypatch.setattr(Filters, "__init__", record_thread)
    cloud = sim.add_pool("p")
    async with sim:
        sim.add_gpu_pod("pod", affinity={"podAffinity": {}})
        sim.add_system_pod("dns", await joined(sim, "p-1"))
        await sim.until(lambda: not cloud.machines)
    assert threads
    assert threading.current_thread() not in threads
