"""What the agent makes of the driver's recovery actions, memory errors and NVLink notices."""

import asyncio

import pytest

from gpuyard.sandbox.simulator.machine import Driver
from tests.unit.agent.node import NAME
from tests.unit.agent.xid_metrics import scrape

OLD_DRIVER = Driver(version="550.54.15")


def needs(node):
    """Returns what each faulty GPU needs, and whether its work has ended, by index."""
    return {
        gpu["index"]: (fault["needs"], fault.get("endedWork", False))
        for gpu in node.status["gpus"]
        for fault in gpu.get("activeFaults", ())
    }


async def start(make_node, gpus, layout=None, **driver):
    node = make_node(gpus, labels=layout and {"nvidia.com/mig.config": layout}, **driver)
    await node.start()
    await node.until_reason("Ready", "Offered")
    return node


async def test_a_request_for_a_reboot_ends_only_the_work_of_the_card_that_failed(start_node):
    node = await start_node("l4:2")
    node.machine.fault(1, "xid", 62)
    node.machine.fault(1, "reboot-needed")
    await node.until_out({0: "RebootNeeded", 1: "RebootNeeded"})
    assert needs(node) == {0: ("reboot", False), 1: ("reboot", True)}
    assert "Xid62" in [each["reason"] for each in node.status["gpus"][1]["recentFaults"]]
    await node.reboot()
    await node.until_out({})


async def test_a_gpu_waits_while_its_peer_traffic_drains_and_records_no_fault(start_node):
    node = await start_node("l4:1")
    node.machine.fault(0, "drain-p2p")
    await node.until_out({0: "DrainingPeerTraffic"})
    assert (node.status["gpus"][0]["state"], needs(node)) == ("Waiting", {})
    node.machine.fault(0, "clear")
    await node.until_out({})


async def test_a_passed_check_does_not_lift_a_fault_that_needs_a_reset(start_node):
    node = await start_node("h100-80gb:1")
    node.machine.fault(0, "xid", 74)
    await asyncio.sleep(30)
    assert (needs(node), node.contexts()) == ({0: ("reset", False)}, [1])
    await node.reboot()
    await node.until_out({})


@pytest.mark.parametrize(
    ("gpus", "kind", "driver", "ended"),
    [
        ("h100-80gb:1", "contained", Driver(), False),
        ("h100-80gb:1", "contained", OLD_DRIVER, False),
        ("h100-80gb:1", "ecc", Driver(), True),
        ("t4:1", "ecc", OLD_DRIVER, True),
    ],
)
async def test_a_contained_memory_error_ends_no_work(make_node, gpus, kind, driver, ended):
    node = await start(make_node, gpus, driver=driver)
    node.machine.fault(0, kind)
    await asyncio.sleep(15)
    assert (node.out_of_service(), needs(node)) == ({0: "Xid48"}, {0: ("reset", ended)})


@pytest.mark.parametrize("layout", [None, "all-1g.6gb"])
async def test_a_pending_remap_is_a_warning_if_the_driver_asks_for_nothing(make_node, layout):
    node = await start(make_node, "a30:1", layout)
    node.machine.fault(0, "remap-pending")
    await node.until(lambda: node.api.events("RowRemapPending", about=NAME))
    assert (node.out_of_service(), needs(node)) == ({}, {})


@pytest.mark.parametrize("layout", [None, "all-1g.6gb"])
async def test_a_pending_remap_needs_a_reset_if_the_driver_cannot_say(make_node, layout):
    node = await start(make_node, "a30:1", layout, driver=OLD_DRIVER)
    node.machine.fault(0, "remap-pending")
    await node.until(lambda: needs(node) == {0: ("reset", False)})
    await node.restart_agent()
    await asyncio.sleep(15)
    assert node.out_of_service() == {0: "RowRemapPending"}
    await node.reboot()
    await node.until(lambda: not node.out_of_service())


async def test_nvlink_notices_are_harmless_and_a_fatal_error_of_the_same_code_is_not(start_node):
    node = await start_node("b200:1")
    for _ in range(3):
        node.machine.fault(0, "nvlink-notice")
        await asyncio.sleep(10)
        assert node.out_of_service() == {}
    node.machine.fault(0, "xid", 145)
    await node.until_out({0: "Xid145"})
    counts = scrape(node).by("kind", "gpuyard_xid_errors_total", xid="145")
    assert counts == {"harmless": 3, "reset": 1}


async def test_a_card_that_hangs_needs_a_reset_only_after_a_minute(start_node):
    node = await start_node("l4:2")
    node.machine.fault(0, "hang")
    await node.until(lambda: needs(node) == {0: ("retest", False)})
    (first,) = node.status["gpus"][0]["activeFaults"]
    await node.until(lambda: needs(node) == {0: ("reset", False)})
    assert node.status["gpus"][0]["activeFaults"] == [first | {"needs": "reset"}]
