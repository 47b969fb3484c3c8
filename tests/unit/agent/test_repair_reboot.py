"""The reboot for a repair: only when the controller approves it for this boot, and so only once."""

import asyncio
from unittest.mock import patch

import pytest

from gpuyard.api.repair import repair_reboot_id
from gpuyard.host.child import Finished
from gpuyard.sandbox.cluster import passthrough
from tests.unit.agent.node import GPU


@pytest.fixture
async def node(start_node):
    node = await start_node("l4:2", layout="all-disabled")
    node.set_policy(repair={"upTo": "reboot"})
    node.machine.fault(0, "lost")
    await node.until_allocatable(1)
    return node


def approve(node):
    node.set_spec(approvedReboot=repair_reboot_id(node.status["bootId"]))


async def test_an_approval_causes_one_reboot_even_if_the_state_file_is_lost(node):
    approve(node)
    (saved,) = await node.until(lambda: node.reboot_calls)
    await asyncio.sleep(5)
    assert (node.kubelet.healthy(GPU), saved["rebooted_for_mig"]) == ([], False)
    assert ("rebootRequest" in node.status, node.layout["state"] == "rebooting") == (False, False)

    await node.kill_agent()
    node.state_file.unlink()
    await node.reboot()
    await asyncio.sleep(30)
    assert (len(node.reboot_calls), node.allocatable() > 0) == (1, True)


@pytest.mark.parametrize("obstacle", ["policy", "read-only", "pod", "another boot"])
async def test_the_agent_does_not_rely_on_the_approval_alone(node, obstacle):
    if obstacle == "policy":
        node.set_policy(repair={"upTo": "reset"})
    elif obstacle == "read-only":
        passthrough.mark_read_only(node.path)
    elif obstacle == "pod":
        await node.start_pod()
    await asyncio.sleep(1)
    if obstacle == "another boot":
        node.set_spec(approvedReboot=repair_reboot_id("earlier"))
    else:
        approve(node)
    await asyncio.sleep(30)
    assert (node.reboot_calls, node.allocatable()) == ([], 1)


async def test_a_reboot_command_that_fails_gives_the_gpus_back_and_is_not_repeated_at_once(node):
    failure = Finished(1, "", "Failed to talk to init daemon")
    with patch("gpuyard.agent.actuate.reboot.run_with_deadline", return_value=failure) as command:
        approve(node)
        await asyncio.sleep(60)
    assert (command.call_count, node.allocatable()) == (1, 1)
