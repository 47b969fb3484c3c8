"""Faults on simulated GPUs: what is withdrawn, what stays, and what comes back."""

import asyncio

import pytest

from gpuyard.errors import GpuyardError
from tests.unit.agent.node import GPU, NAME

SMALL = "nvidia.com/mig-1g.6gb"
FAULTS = [
    ("xid", 79, "Xid79"),
    ("ecc", None, "Xid48"),
    ("lost", None, "GpuLost"),
    ("hang", None, "GpuNotResponding"),
    ("narrow-link", None, "PcieLinkNarrowed"),
    ("nvlink-down", None, "NvLinkDown"),
    ("overheat", None, "ThermalSlowdown"),
]
# What each of those faults needs, and whether it has ended the work on its GPU.
REPAIRS = {
    "Xid79": ("reset", True),
    "Xid48": ("reset", True),
    "GpuLost": ("reboot", True),
    "GpuNotResponding": ("retest", False),
    "PcieLinkNarrowed": ("reset", False),
    "NvLinkDown": ("reset", False),
    "ThermalSlowdown": ("retest", False),
}


@pytest.mark.parametrize(("kind", "code", "reason"), FAULTS, ids=[each[0] for each in FAULTS])
async def test_a_fault_takes_one_gpu_which_returns_after_a_cuda_check(
    start_node, kind, code, reason
):
    node = await start_node("h100-80gb:8" if kind == "nvlink-down" else "h100-80gb:2")
    node.machine.fault(0, kind, code)
    await node.until_out({0: reason})
    assert node.kubelet.healthy(GPU) == node.machine.uuids[1:]
    await asyncio.sleep(12)
    assert node.out_of_service() == {0: reason}
    assert node.api.events(reason, about=NAME)
    gpu = node.status["gpus"][0]
    (fault,) = gpu["activeFaults"]
    assert (fault["needs"], fault.get("endedWork", False)) == REPAIRS[reason]
    assert gpu["serial"]

    node.machine.fault(0, "clear")

    await node.until_out({})
    assert node.contexts()[0] > 1
    assert not {"fault", "activeFaults"} & node.status["gpus"][0].keys()
    assert {"reason": reason, "time": fault["since"]} in node.status["gpus"][0]["recentFaults"]


async def test_a_pod_is_told_of_a_fault_and_its_gpu_is_retested_only_after_it(start_node):
    node = await start_node("l4:2")
    pod, (uuid,) = await node.start_pod()
    await node.until(lambda: node.status.get("holders"))
    gpu = node.machine.uuids.index(uuid)
    for code in (13, 31, 43, 69):
        node.machine.fault(1 - gpu, "xid", code)
    node.machine.fault(gpu, "xid", 119)
    await node.until_out({gpu: "Xid119"})
    await node.until(lambda: node.api.events("Xid119", about=pod))

    node.machine.fault(gpu, "clear")
    await asyncio.sleep(30)
    assert (node.out_of_service(), node.contexts()) == ({gpu: "Xid119"}, [1, 1])

    node.end_pod(pod)
    await node.until_out({})


async def test_faults_outlive_the_agent_and_a_reboot_clears_those_that_need_a_reset(start_node):
    node = await start_node("a30:2")
    node.machine.fault(0, "xid", 48)
    node.machine.fault(1, "remap-failed")
    both = {0: "Xid48", 1: "RowRemapFailed"}
    await node.until_out(both)
    # Earlier versions let the controller overrule faults with this field.
    node.set_spec(distrustedFaults=["Xid48"])
    await node.restart_agent()
    await asyncio.sleep(10)
    assert (node.out_of_service(), node.allocatable()) == (both, 0)

    await node.reboot()
    await node.until_out({1: "RowRemapFailed"})
    node.release(1)
    await node.until_out({})


async def test_faults_outlive_a_damaged_state_file_and_an_earlier_release(start_node):
    node = await start_node("l4:2")
    node.release(0, 1)
    await asyncio.sleep(2)
    # Nothing in the card's counters shows this fault, so only its record keeps the GPU out.
    node.machine.fault(0, "xid", 64)
    await node.until_out({0: "Xid64"})

    await node.kill_agent()
    node.state_file.write_text("{")
    await node.start()

    await asyncio.sleep(10)
    assert (node.out_of_service(), node.allocatable()) == ({0: "Xid64"}, 1)
    assert node.status["gpus"][0]["faultNeedsRelease"]


async def test_an_intact_state_file_wins_over_an_old_status(start_node):
    node = await start_node("l4:1")
    await node.kill_agent()
    (gpu,) = node.status["gpus"]
    node.set_status(gpus=[gpu | {"fault": "Xid64", "reason": "Xid64", "state": "Unusable"}])
    await node.start()
    await node.until_out({})


async def test_for_maintenance_the_agent_closes_nvml_so_that_a_card_can_be_reset(start_node):
    node = await start_node("a30:2")
    node.machine.fault(1, "xid", 48)
    await node.until_out({1: "Xid48"})
    with pytest.raises(GpuyardError, match="in use"):
        node.machine.reset(1)
    node.set_spec(maintenance=True)
    await node.until_reason("DriverReady", "DriverReleased")
    node.machine.reset(1)
    await node.restart_agent()
    await asyncio.sleep(5)
    assert (node.nvml.starts, node.allocatable()) == (0, 0)
    node.set_spec(maintenance=None)
    await node.until_out({})


async def test_a_gpu_that_fails_its_retest_stays_out_and_is_tried_less_often(start_node):
    node = await start_node("l4:1")
    node.machine.fault(0, "xid", 119)
    await node.until_out({0: "Xid119"})
    node.machine.fault(0, "clear")
    node.machine.miscompute(0)
    await asyncio.sleep(70)
    # The first validation, and retests after 3, 6, 12 and 24 s.
    assert (node.out_of_service(), node.contexts()) == ({0: "Xid119"}, [5])
    assert node.status["gpus"][0]["activeFaults"][0]["needs"] == "reset"


async def test_cancelling_a_retest_leaves_the_shared_nvml_child_running(start_node):
    node = await start_node("l4:1")
    node.nvml.delays["calls.users"] = 4
    node.machine.fault(0, "xid", 109)
    await node.until_out({0: "Xid109"})
    node.machine.fault(0, "clear")
    await node.until(lambda: node.nvml.last_call == "calls.users")
    node.set_spec(quarantine={node.machine.uuids[0]: {"by": "test", "time": "now"}})
    await asyncio.sleep(15)
    assert (node.out_of_service(), node.nvml.starts) == ({0: "Quarantined"}, 1)


async def test_a_fault_of_one_slice_withdraws_that_slice_alone(start_node):
    node = await start_node("a30:1", "all-1g.6gb")
    faulty = node.slices(0)[2]
    node.machine.set_processes(0, [4242], device=faulty)
    node.machine.fault_slice(0, faulty, 119)
    await asyncio.sleep(10)
    assert node.allocatable(SMALL) == 3
    assert node.status["gpus"][0]["withheld"] == {faulty: "Xid119"}
    node.machine.set_processes(0, [], device=faulty)
    await node.until_allocatable(4, SMALL)


@pytest.mark.parametrize(("fault", "reason"), [("lost", "GpuLost"), ("hang", "GpuNotResponding")])
async def test_a_failed_card_stops_no_other_even_after_a_restart(start_node, fault, reason):
    node = await start_node("l4:2")
    await asyncio.sleep(1)
    labels = node.labels
    node.machine.fault(0, fault)
    await node.until_reason("Ready", reason)
    await node.restart_agent()
    await node.until_out({0: reason})
    assert (node.kubelet.healthy(GPU), node.labels) == (node.machine.uuids[1:], labels)
    node.machine.fault(0, "clear")
    await node.until_out({})
