"""Xids from the kernel log: each counts once, whichever way and whenever it arrives."""

import asyncio
import json
import os

import pytest

from tests.unit.agent.node import NAME
from tests.unit.agent.xid_metrics import scrape, xid_counts

SMALL = "nvidia.com/mig-1g.6gb"


def xid_line(node, code, text="x"):
    return f"NVRM: Xid (PCI:{node.store.read()['cards'][0]['address'][:-2]}): {code}, {text}"


async def test_an_xid_counts_once_with_or_without_its_event_and_however_many_lines(start_node):
    node = await start_node("l4:2")
    node.machine.log(xid_line(node, 13, "Graphics SM Warp Exception"))
    node.machine.fault(0, "xid", 13)
    node.machine.fault(0, "xid", 31)
    node.machine.fault(0, "xid", 31)
    node.machine.fault(1, "xid", 119)
    await node.until_out({1: "Xid119"})
    assert xid_counts(node) == {(0, 13): 1, (0, 31): 2, (1, 119): 1, (1, 154): 1}


async def test_a_line_that_a_process_wrote_or_that_names_another_card_is_ignored(start_node):
    node = await start_node("l4:1")
    node.machine.log(xid_line(node, 79), from_process=True)
    node.machine.log("NVRM: Xid (PCI:0000:ff:00): 79, x")
    node.machine.log(xid_line(node, 43))
    await asyncio.sleep(10)
    assert (node.out_of_service(), xid_counts(node)) == ({}, {(0, 43): 1})


async def test_an_xid_while_the_agent_was_down_counts_once_and_before_any_offer(start_node):
    node = await start_node("l4:2")
    node.machine.fault(1, "xid", 31)
    await asyncio.sleep(10)
    await node.kill_agent()
    node.machine.fault(0, "xid", 74)
    await node.start()
    await node.until(lambda: node.kubelet.devices)
    assert node.machine.uuids[0] not in node.kubelet.healthy("nvidia.com/gpu")
    await node.until_out({0: "Xid74"})
    assert xid_counts(node) == {(0, 74): 1}

    node.release(0)
    await node.until_out({})
    await node.restart_agent()
    await asyncio.sleep(10)
    assert (node.out_of_service(), xid_counts(node)) == ({}, {})


async def test_after_a_reboot_the_new_log_is_read_from_its_start(start_node):
    node = await start_node("l4:1")
    for _ in range(3):
        node.machine.fault(0, "xid", 31)
    await asyncio.sleep(10)
    await node.kill_agent()
    node.machine.boot()
    node.machine.fault(0, "xid", 74)
    (node.path / "proc/sys/kernel/random/boot_id").write_text("the next boot")
    await node.start()
    await node.until_out({0: "Xid74"})


@pytest.mark.parametrize("state", ["none", "without a position"])
async def test_with_no_position_an_old_xid_counts_only_if_the_driver_shows_a_fault(
    make_node, state
):
    node = make_node("l4:2")
    if state != "none":
        await node.start()
        await node.until_reason("Ready", "Offered")
        await node.kill_agent()
        saved = node.saved
        del saved["kernel_log_position"]
        node.state_file.write_text(json.dumps(saved))
    for gpu, code in ((0, 48), (0, 64), (0, 31), (1, 119)):
        node.machine.fault(gpu, "xid", code)
    node.machine.fault(0, "clear")
    await node.start()
    await node.until_out({1: "Xid119"})
    assert xid_counts(node) == {(1, 119): 1}
    assert "recentFaults" not in node.status["gpus"][0]


async def test_a_slices_xid_takes_only_that_slice_though_its_line_names_the_card(start_node):
    node = await start_node("a30:1", "all-1g.6gb")
    faulty = node.slices(0)[1]
    node.machine.fault_slice(0, faulty, 95)
    await asyncio.sleep(15)
    (fault,) = node.status["gpus"][0]["activeFaults"]
    assert (fault["migDevice"], fault["needs"], fault["endedWork"]) == (faulty, "reset", True)
    assert (node.allocatable(SMALL), xid_counts(node)) == (3, {(0, 95): 1})
    assert [each["reason"] for each in node.status["gpus"][0]["recentFaults"]] == ["Xid95"]


async def test_a_line_with_no_event_takes_a_partitioned_card_and_ends_no_work(start_node):
    node = await start_node("a30:1", "all-1g.6gb")
    node.machine.log(xid_line(node, 95))
    await node.until_allocatable(0, SMALL)
    (fault,) = await node.until(lambda: node.status["gpus"][0].get("activeFaults"))
    assert fault.keys() == {"reason", "since", "needs"}


async def test_a_log_that_signals_its_records_is_read_at_once(make_node):
    node = make_node("l4:1")
    (kmsg := node.path / "dev/kmsg").unlink()
    os.mkfifo(kmsg)
    with open(kmsg, "r+b", buffering=0) as kernel:
        await node.start()
        await node.until_reason("Ready", "Offered")
        kernel.write(f"4,1,0,-;{xid_line(node, 74)}\n".encode())
        await node.until(lambda: node.out_of_service() == {0: "Xid74"}, timeout=1)
        await node.stop()


async def test_without_a_log_nvmls_events_and_the_recovery_action_still_count(make_node):
    node = make_node("l4:2")
    (node.path / "dev/kmsg").unlink()
    await node.start()
    await node.until_reason("Ready", "Offered")
    node.machine.fault(0, "xid", 74)
    node.machine.fault(1, "xid", 119)
    await node.until_out({0: "Xid74", 1: "ResetNeeded"})
    assert scrape(node).values("gpuyard_kernel_log_readable") == [0]


async def test_a_fatal_sxid_is_reported_and_withdraws_nothing(start_node):
    node = await start_node("h100-80gb:4")
    node.machine.fault(0, "sxid")
    await node.until(lambda: node.api.events("NvSwitchError", about=NAME))
    errors = scrape(node).by("sxid", "gpuyard_sxid_errors_total", severity="fatal")
    assert (errors, node.out_of_service()) == ({"20034": 1}, {})
