"""Resetting one GPU: once for each request, only when it is free, and beside working neighbours."""

import asyncio
import errno
import os
from unittest.mock import patch

import pytest

from gpuyard.agent.checkpoint import CheckpointFile
from gpuyard.agent.plan.reset import WAIT_SECONDS
from gpuyard.api import names
from gpuyard.host import reset
from gpuyard.sandbox.cluster import passthrough
from gpuyard.sandbox.simulator import smi
from gpuyard.sandbox.simulator.machine import Driver
from tests.unit.agent.node import GPU

SLICE = "nvidia.com/mig-3g.40gb"
STEPS = ("wait", "detach", "disable-persistence", "reset", "restore-persistence", "attach")


def ask(node, gpu=0, id="first"):
    node.set_spec(approvedResets={node.machine.uuids[gpu]: {"id": id}})


def last_reset(node, gpu=0):
    return node.status["gpus"][gpu].get("lastReset", {})


async def until_reset(node, state, gpu=0, id="first", timeout=120):
    def reached():
        return (last_reset(node, gpu).get("id"), last_reset(node, gpu).get("state")) == (id, state)

    await node.until(reached, timeout)
    return last_reset(node, gpu).get("message", "")


async def until_step(node, step):
    """Returns in the instant after the agent has saved `step`, before the step has any effect."""
    reached, save = asyncio.Event(), CheckpointFile.save

    def watched(self, checkpoint, **options):
        save(self, checkpoint, **options)
        if any(record.step == step for record in checkpoint.resets.values()):
            assert reached.is_set() or options["fsync"]
            reached.set()

    with patch.object(CheckpointFile, "save", watched):
        await asyncio.wait_for(reached.wait(), 120)


async def faulty(start_node, gpus="l4:2"):
    node = await start_node(gpus)
    node.machine.fault(0, "ecc")
    await node.until(lambda: node.status["gpus"][0].get("fault") == "Xid48")
    return node


async def test_a_faulty_gpu_is_reset_once_checked_and_advertised_again(start_node):
    node = await faulty(start_node)
    checks = node.contexts()
    ask(node)
    await until_reset(node, "Succeeded")
    assert [each["needs"] for each in node.status["gpus"][0]["activeFaults"]] == ["retest"]
    await node.until_out({})
    assert (node.contexts()[0] > checks[0], node.contexts()[1]) == (True, checks[1])
    assert len(node.api.events("GpuBack")) == 1

    await node.restart_agent()
    await node.reboot()
    await node.until_out({})
    assert (node.machine.resets(0), node.machine.resets(1)) == (1, 0)


@pytest.mark.parametrize("persistence", [True, False])
async def test_a_healthy_gpu_leaves_behind_a_placeholder_and_keeps_its_persistence_mode(
    start_node, persistence
):
    node = await start_node("l4:2")
    smi.run(node.store, ["-pm", str(int(persistence)), "-i", "0"])
    with patch.object(node.kubelet, "admit", wraps=node.kubelet.admit) as admit:
        ask(node)
        await until_reset(node, "Succeeded")
    await node.until_out({})
    assert names.PLACEHOLDER_PREFIX in admit.call_args.args[0]
    assert (node.machine.resets(0), node.machine.persistence_mode(0)) == (1, persistence)


async def test_a_driver_that_cannot_say_what_it_needs_is_satisfied_by_the_reset(make_node):
    node = make_node("l4:1", driver=Driver(version="550.163.01"))
    await node.start()
    await node.until_allocatable(1)
    node.machine.fault(0, "xid", 48)
    await node.until_out({0: "Xid48"})
    await asyncio.sleep(30)
    assert node.allocatable() == 0
    ask(node)
    await node.until_out({})


async def test_the_neighbours_are_advertised_and_served_throughout_and_their_xids_count(start_node):
    node = await faulty(start_node, "h100-80gb:3")
    await node.until_allocatable(2)
    node.machine.set_reset(0, seconds=60)
    neighbours, seen = set(node.machine.uuids[1:]), []

    async def watch():
        while True:
            seen.append((neighbours <= set(node.kubelet.healthy(GPU)), node.allocatable() >= 2))
            await asyncio.sleep(0.01)

    watcher = asyncio.create_task(watch())
    ask(node)
    await until_reset(node, "Succeeded")
    await node.until_out({})
    watcher.cancel()
    assert set(seen) == {(True, True)}

    ask(node, id="second")
    await until_step(node, "reset")
    _, (device,) = await node.start_pod()
    other = node.machine.uuids.index((neighbours - {device}).pop())
    node.machine.fault(other, "xid", 48)
    await node.until_out({0: "Resetting", other: "Xid48"})
    assert (last_reset(node)["state"], node.machine.resets(0)) == ("Running", 1)


async def test_a_neighbours_mig_change_waits_for_the_reset_and_does_not_fail(start_node):
    node = await start_node("h100-80gb:2")
    node.machine.set_reset(0, seconds=60)
    ask(node)
    await until_step(node, "reset")
    await node.set_layout("all-3g.40gb", "pending")
    while last_reset(node)["state"] == "Running":
        assert (node.layout["state"], node.slices(1)) == ("pending", [])
        await asyncio.sleep(0.5)
    await node.until_allocatable(4, SLICE)
    assert last_reset(node)["state"] == "Succeeded"


async def test_an_agent_that_starts_during_a_reset_gives_the_neighbours_no_fault(start_node):
    node = await start_node("l4:2")
    node.machine.set_reset(0, seconds=60)
    ask(node)
    await until_step(node, "disable-persistence")
    await node.restart_agent()
    await node.until_out({0: "Resetting", 1: "AwaitingReset"})
    await until_reset(node, "Succeeded")
    await node.until_out({})
    assert "recentFaults" not in node.status["gpus"][1]


async def test_a_neighbour_that_missed_a_deadline_needs_no_reset_for_the_wait(start_node):
    node = await start_node("l4:2")
    node.machine.set_reset(0, seconds=150)
    node.machine.fault(1, "hang")
    await node.until_out({1: "GpuNotResponding"})
    ask(node)
    await until_step(node, "reset")
    await asyncio.sleep(20)
    node.machine.fault(1, "clear")
    await asyncio.sleep(100)
    assert [each["needs"] for each in node.status["gpus"][1]["activeFaults"]] == ["retest"]
    await node.until_out({})


async def test_one_failed_scan_does_not_keep_the_neighbours_out_until_the_reset_ends(start_node):
    node = await start_node("l4:2")
    node.machine.set_reset(0, seconds=150)
    ask(node)
    await until_step(node, "reset")
    with patch("gpuyard.host.devices.make_nodes", side_effect=OSError("no room")):
        node.agent._discovery.rescan()
        await node.until_allocatable(0)
    await node.until(lambda: node.out_of_service().get(1) in (None, "Validating"), timeout=10)


async def test_a_reset_waits_for_the_pod_and_then_for_the_process(start_node):
    node = await start_node("l4:1")
    pod, _ = await node.start_pod()
    node.machine.set_processes(0, [4242])
    ask(node)
    await asyncio.sleep(30)
    assert pod in await until_reset(node, "Waiting")
    node.end_pod(pod)
    await node.until(lambda: "process 4242" in last_reset(node).get("message", ""))
    assert (node.machine.resets(0), node.machine.persistence_mode(0)) == (0, True)
    assert node.kubelet.healthy(GPU) == []
    node.machine.set_processes(0, [])
    await until_reset(node, "Succeeded")


@pytest.mark.parametrize("cancelled", [True, False])
async def test_a_reset_that_is_cancelled_or_waits_too_long_gives_the_gpu_back(
    start_node, cancelled
):
    node = await start_node("l4:1")
    node.machine.set_processes(0, [4242])
    ask(node)
    await node.until_allocatable(0)
    if cancelled:
        node.set_spec(approvedResets=None)
    await until_reset(node, "Refused", timeout=10 if cancelled else WAIT_SECONDS + 10)
    node.machine.set_processes(0, [])
    await node.until_allocatable(1)
    await asyncio.sleep(10)
    assert node.machine.resets(0) == 0


@pytest.mark.parametrize(
    ("arrange", "words"),
    [
        (lambda machine: machine.set_resettable(False), "exit status 3"),
        (lambda machine: machine.load_module("nvidia_drm"), "exit status 255"),
    ],
)
async def test_a_refused_reset_leaves_the_gpu_as_it_was(start_node, arrange, words):
    node = await start_node("l4:2")
    arrange(node.machine)
    ask(node)
    assert words in await until_reset(node, "Refused")
    await node.until_out({})
    assert (node.machine.resets(0), node.machine.persistence_mode(0)) == (0, True)


@pytest.mark.parametrize("cause", ["lost", "reboot", "read-only", "full disk"])
async def test_some_resets_are_refused_without_running_nvidia_smi(start_node, cause):
    node, replace = await faulty(start_node), os.replace

    def write(source, target):
        if cause == "full disk" and target == node.state_file:
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(source, target)

    if cause == "lost":
        node.machine.fault(0, "lost")
    elif cause == "reboot":
        with node.store.edit() as state:
            state["cards"][0]["symptoms"]["recovery-action"] = 2
    elif cause == "read-only":
        passthrough.mark_read_only(node.path)
    await asyncio.sleep(15)
    assert node.status.get("readOnly", False) == (cause == "read-only")
    with patch.object(smi, "run") as run, patch.object(os, "replace", write):
        ask(node)
        await until_reset(node, "Refused")
    assert not run.called


async def test_a_node_that_becomes_read_only_halfway_is_not_reset(start_node):
    node = await start_node("l4:1")
    ask(node)
    await until_step(node, "disable-persistence")
    await asyncio.sleep(0.05)
    passthrough.mark_read_only(node.path)
    await until_reset(node, "Refused")
    assert (node.machine.resets(0), node.machine.persistence_mode(0)) == (0, True)


async def test_after_a_reset_that_does_not_help_the_gpu_stays_out(start_node):
    node = await faulty(start_node)
    node.machine.set_reset(0, helps=False)
    ask(node)
    await until_reset(node, "Succeeded")
    await asyncio.sleep(60)
    assert [each["needs"] for each in node.status["gpus"][0]["activeFaults"]] == ["reset"]
    assert (node.allocatable(), node.machine.resets(0)) == (1, 1)


async def test_a_gpu_that_hangs_is_reset(start_node):
    node = await start_node("l4:2")
    node.machine.fault(0, "hang")
    await node.until_out({0: "GpuNotResponding"})
    ask(node)
    await until_reset(node, "Succeeded")
    await node.until_out({})


async def test_a_hung_nvidia_smi_fails_at_its_deadline_and_the_next_gpu_gets_its_turn(start_node):
    node = await start_node("l4:3")
    node.machine.set_reset(0, seconds=10**6)
    ask(node)
    await until_reset(node, "Running")
    ask(node, gpu=1)
    await asyncio.sleep(60)
    assert (last_reset(node, 1)["state"], node.allocatable()) == ("Waiting", 1)
    await until_reset(node, "Failed", timeout=reset.RESET_SECONDS)
    await until_reset(node, "Succeeded", gpu=1)
    assert node.machine.persistence_mode(0)


@pytest.mark.parametrize("event", ["restart_agent", "reboot"])
@pytest.mark.parametrize("step", STEPS)
async def test_a_reset_survives_a_kill_or_a_reboot_at_each_step(make_node, step, event):
    node = make_node("h100-80gb:1")
    node.machine.partition(0, ["3g.40gb", "3g.40gb"])
    await node.start()
    await node.until_allocatable(2, SLICE)
    ask(node)
    await until_step(node, step)
    await getattr(node, event)()

    # Nothing shows whether the killed nvidia-smi had reset a healthy GPU, and it is not run again.
    await until_reset(
        node, "Failed" if (step, event) == ("reset", "restart_agent") else "Succeeded"
    )
    await node.until_allocatable(2, SLICE)
    assert (node.machine.resets(0), node.machine.persistence_mode(0)) == (step != "reset", True)


async def test_a_reset_whose_end_the_agent_missed_counts_if_the_fault_is_gone(start_node):
    node = await faulty(start_node)
    ask(node)
    await until_step(node, "reset")
    await node.kill_agent()
    assert smi.run(node.store, ["--gpu-reset", "-i", "0"])[0] == 0
    await node.start()
    await until_reset(node, "Succeeded")
    await node.until_out({})
    assert (node.machine.resets(0), node.machine.persistence_mode(0)) == (1, True)


@pytest.mark.parametrize(("step", "state"), [("attach", "Failed"), ("done", "Succeeded")])
async def test_a_request_is_not_repeated_when_the_state_file_is_lost(start_node, step, state):
    node = await start_node("l4:1")
    ask(node)
    await (until_reset(node, "Succeeded") if step == "done" else until_step(node, step))
    await node.kill_agent()
    node.state_file.unlink()
    await node.start()
    await asyncio.sleep(30)
    assert (last_reset(node)["state"], node.machine.resets(0), node.allocatable()) == (state, 1, 1)


@pytest.mark.parametrize("layout", [None, "on-demand", "all-3g.40gb"])
@pytest.mark.parametrize("model", ["a100-80gb", "h100-80gb"])
async def test_a_slices_fault_ends_with_a_reset_and_the_slices_come_back(make_node, model, layout):
    node = make_node(f"{model}:1", labels={"nvidia.com/mig.config": layout} if layout else None)
    slices = node.machine.partition(0, ["3g.40gb", "3g.40gb"])
    await node.start()
    await node.until_allocatable(2, SLICE)
    node.machine.fault_slice(0, slices[0], 95)
    await node.until_allocatable(1, SLICE)
    checks, whole = node.contexts()[0], []
    ask(node)
    await until_reset(node, "Succeeded")
    await node.until(
        lambda: whole.extend(node.kubelet.healthy(GPU)) or node.allocatable(SLICE) == 2
    )
    assert (whole, node.contexts()[0], node.machine.resets(0)) == ([], checks + 2, 1)

    if not layout:
        await node.until(lambda: not node.saved["resets"][node.machine.uuids[0]]["mig_config"])
        node.machine.partition(0, ["3g.40gb"])
        await asyncio.sleep(90)
        assert len(node.slices(0)) == 1, "slices that are removed later stay removed"


async def test_healthy_slices_stay_in_service_until_the_driver_asks_for_a_drain(make_node):
    node = make_node("h100-80gb:1")
    slices = node.machine.partition(0, ["3g.40gb", "3g.40gb"])
    await node.start()
    await node.until_allocatable(2, SLICE)
    node.machine.fault_slice(0, slices[0], 95)
    await asyncio.sleep(60)
    assert node.allocatable(SLICE) == 1
    node.machine.fault(0, "contained")
    await node.until_allocatable(0, SLICE)


async def test_a_gpu_is_not_advertised_until_it_has_joined_the_fabric_again(start_node):
    node = await start_node("h100-80gb:8")
    ask(node)
    await until_step(node, "reset")
    node.machine.set_fabric(False)
    await until_reset(node, "Succeeded")
    await asyncio.sleep(20)
    assert node.machine.uuids[0] not in node.kubelet.healthy(GPU)
    node.machine.set_fabric(True)
    await node.until_out({})
