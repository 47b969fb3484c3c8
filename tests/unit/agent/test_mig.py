"""MIG layouts and time-slicing on simulated GPUs."""

import asyncio
import json

import pytest

from gpuyard.api import names
from gpuyard.host.node_paths import CDI_SPEC
from tests.unit.agent.node import GPU, NAME

pytestmark = pytest.mark.integration

SMALL, MEDIUM, WHOLE = (f"nvidia.com/mig-{name}" for name in ("1g.6gb", "2g.12gb", "4g.24gb"))


async def test_a_reboot_restores_the_layout_and_validates_its_slices_again(start_node):
    node = await start_node("a30:1")
    await node.set_layout("all-1g.6gb")
    assert (node.allocatable(SMALL), node.allocatable(), node.contexts()) == (4, 0, [5])
    await node.reboot()
    await node.until_allocatable(4, SMALL)
    assert node.contexts() == [9]
    assert node.labels["nvidia.com/gpu.product"] == "NVIDIA-A30"


async def test_a_reboot_restores_the_last_slices_when_no_layout_is_named_any_more(start_node):
    node = await start_node("a30:1", "all-2g.12gb")
    await node.set_layout(None)
    await node.reboot()
    await node.until(lambda: node.allocatable(MEDIUM) == 2 and not node.layout)


async def test_an_unknown_layout_is_refused_with_the_nearest_and_changes_nothing(start_node):
    node = await start_node("a30:1", "all-balanced")
    before = node.slices(0)
    await node.set_layout("all-1g.5gb", "failed")
    assert "all-1g.6gb" in node.layout["message"]
    assert (node.slices(0), node.allocatable(MEDIUM)) == (before, 1)


async def test_a_change_goes_around_a_running_pod_and_finishes_when_it_ends(start_node):
    node = await start_node("a30:2", "all-balanced")
    _, (kept,) = await node.start_pod(SMALL)
    blocker, (blocking,) = await node.start_pod(MEDIUM)

    await node.set_layout("all-1g.6gb", "pending")

    await node.until(lambda: (node.allocatable(SMALL), node.allocatable(MEDIUM)) == (6, 0))
    await node.until(lambda: node.api.events("LayoutWaiting", about=blocker))
    assert node.layout["blockedBy"] == [f"default/{blocker}"]
    assert {kept, blocking} <= {*node.slices(0), *node.slices(1)}
    node.end_pod(blocker)
    await node.set_layout("all-1g.6gb")
    assert node.allocatable(SMALL) == 8
    assert kept in node.kubelet.healthy(SMALL)


async def test_nothing_is_withdrawn_for_a_change_that_cannot_start(start_node):
    node = await start_node("a30:1", "all-2g.12gb")
    (marker := node.path / "etc/gpuyard/read-only").parent.mkdir(parents=True)
    marker.touch()
    node.api.latency = 0.01
    await node.set_layout("all-disabled", "failed")
    await asyncio.sleep(5)
    assert "/etc/gpuyard/read-only" in node.layout["message"]
    assert node.allocatable(MEDIUM) == 2
    marker.unlink()
    await node.until_allocatable(1)


async def test_a_process_in_the_way_is_named_and_a_failing_call_is_retried(start_node):
    node = await start_node("a30:1", "all-2g.12gb")
    busy = node.slices(0)[0]
    node.machine.set_processes(0, [4242], device=busy)
    await node.set_layout("all-4g.24gb", "pending")
    await node.until(lambda: "process 4242" in node.layout.get("message", ""))

    node.machine.fail_call("nvmlGpuInstanceCreateComputeInstance", 999, times=2)
    node.machine.set_processes(0, [], device=busy)

    await node.set_layout("all-4g.24gb")
    assert node.allocatable(WHOLE) == 1
    assert node.api.events("LayoutFailed", about=NAME)
    spec = json.loads((node.path / CDI_SPEC.lstrip("/")).read_text())
    assert set(node.slices(0)) <= {device["name"] for device in spec["devices"]}


async def test_slices_made_by_hand_are_adopted_with_no_layout_and_undone_under_one(start_node):
    node = await start_node("a30:1", "all-4g.24gb")
    await node.set_layout(None)
    by_hand = node.machine.partition(0, ["1g.6gb@3", "1c.2g.12gb"])
    await node.until_allocatable(1, "nvidia.com/mig-1c.2g.12gb")
    assert set(node.kubelet.healthy(SMALL)) < set(by_hand)
    await node.set_layout("all-2g.12gb")
    assert (node.allocatable(SMALL), node.allocatable(MEDIUM)) == (0, 2)


async def test_an_agent_killed_in_the_middle_of_a_change_leaves_it_to_the_next(start_node):
    node = await start_node("a30:1", "all-4g.24gb")
    node.nvml.delays["mig.create_slice"] = 30
    await node.set_layout("all-balanced", "pending")
    gpus = node.path / "proc/driver/nvidia/capabilities"
    await node.until(lambda: [i for i in gpus.glob("gpu*/mig/gi*") if not list(i.glob("ci*"))])
    await node.restart_agent()
    await node.set_layout("all-balanced")
    assert [len(each["slices"]) for each in node.status["gpus"][0]["instances"]] == [1, 1, 1]


async def test_single_on_a_mixed_layout_is_refused_and_the_node_keeps_serving(start_node):
    node = await start_node("a30:1", "all-balanced")
    node.set_policy(mig={"strategy": "single"})
    await node.until_reason("PolicyApplied", "Refused")
    assert (node.allocatable(SMALL), node.allocatable(MEDIUM)) == (2, 1)
    await node.set_layout("all-2g.12gb")
    await node.until(lambda: (node.allocatable(), node.allocatable(MEDIUM)) == (2, 0))


async def test_sharing_spares_an_exclusive_pod_and_gives_distinct_cards(start_node):
    node = await start_node("l4:2")
    alone, _ = await node.start_pod()
    node.set_policy(sharing=[{"resource": GPU, "replicas": 3}])
    await node.until(lambda: node.allocatable() == 3 and not node.status.get("withdrawals"))
    assert alone in (await node.until_reason("Ready", "Changing"))["message"]

    doubled, _ = await node.start_pod(count=2)
    await node.until(lambda: node.api.events("FewerGpusThanRequested", about=doubled))
    node.end_pod(doubled)
    node.end_pod(alone)
    await node.until_allocatable(6)
    for _ in range(3):
        _, ids = await node.start_pod(count=2)
        assert {id.partition("::")[0] for id in ids} == set(node.machine.uuids)
    await asyncio.sleep(1)
    assert len(node.api.events("FewerGpusThanRequested")) == 1


async def test_a_rename_and_an_exclusion_apply_together(start_node):
    node = await start_node("l4:2")
    rule = {"resource": GPU, "replicas": 2, "rename": f"{GPU}.shared", "limitOne": True}
    node.set_policy(sharing=[rule], exclude=[0])
    await node.until(lambda: (node.allocatable(f"{GPU}.shared"), node.allocatable()) == (2, 0))


async def test_a_new_node_advertises_nothing_before_its_layout_is_in_place(make_node):
    node = make_node("a30:1", labels={names.LAYOUT_LABEL: "all-1g.6gb"})
    await node.start()
    await node.until_allocatable(4, SMALL)
    assert GPU not in node.object["status"]["capacity"]


async def start_slow_change(start_node, seconds):
    """Of two GPUs with two slices each, the first begins to split one of its slices."""
    node = await start_node("a30:2", "all-2g.12gb")
    await asyncio.sleep(1)
    node.nvml.delays["mig.destroy_slice"] = seconds
    slices = [{"1g.6gb": 2, "2g.12gb": 1}, {"2g.12gb": 2}]
    layout = [
        {"devices": [gpu], "mig-enabled": True, "mig-devices": each}
        for gpu, each in enumerate(slices)
    ]
    node.set_policy(mig={"layouts": {"split": layout}})
    await node.set_layout("split", "pending")
    await node.until(lambda: node.nvml.last_call == "mig.destroy_slice")
    await node.until_allocatable(3, MEDIUM)
    return node


async def test_an_xid_withdraws_a_gpu_during_anothers_slow_change(start_node):
    node = await start_slow_change(start_node, 55)
    node.machine.fault(1, "xid", 48)
    await node.until(lambda: node.out_of_service() == {1: "Xid48"}, timeout=3)


async def test_a_gpu_whose_change_may_hang_is_withdrawn_until_the_change_ends(start_node):
    node = await start_slow_change(start_node, 55)
    await node.until(lambda: node.allocatable(MEDIUM) == 2, timeout=18)
    assert node.out_of_service() == {0: "SlowMigChange"}
    await node.set_layout("split")
    assert (node.allocatable(SMALL), node.allocatable(MEDIUM), node.out_of_service()) == (2, 3, {})


async def test_many_short_changes_do_not_add_up_to_a_long_pause(start_node):
    node = await start_node("a30:8", "all-4g.24gb")
    node.nvml.delays["mig.destroy_slice"] = 4
    await node.set_layout("all-2g.12gb", "pending")
    await node.until(lambda: node.nvml.last_call == "mig.destroy_slice")
    node.machine.fault(7, "narrow-link")
    await node.until(lambda: node.out_of_service().get(7) == "PcieLinkNarrowed", timeout=10)
    await node.until_allocatable(14, MEDIUM)


@pytest.mark.parametrize(("outage", "stays"), [(0, False), (10, True)])
async def test_a_placeholder_stays_while_the_scheduler_may_lag_after_an_outage(
    start_node, outage, stays
):
    node = await start_node("a30:1", "all-2g.12gb")
    if outage:
        with node.api.fail(503):
            node.api.end_watches()
            await asyncio.sleep(outage)
        await asyncio.sleep(3)
    await node.set_layout("all-1g.6gb", "pending")
    await node.until_allocatable(4, SMALL)
    await asyncio.sleep(5)
    assert bool(node.kubelet.pods) == stays
    await node.until(lambda: not node.kubelet.pods, timeout=20)
