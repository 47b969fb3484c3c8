"""What `gpuyard gpu reset` makes of each outcome, against the real agent."""

import asyncio

import pytest

from gpuyard.cli.commands.gpu import _describe_reset
from gpuyard.errors import GpuyardError
from gpuyard.kube import kinds
from gpuyard.operate.reset import reset
from gpuyard.sandbox.cluster import passthrough
from tests.memory import builders
from tests.unit.agent.node import NAME


@pytest.fixture
async def node(start_node):
    node = await start_node("l4:2")
    node.api.add(builders.agent_pod(NAME))
    yield node
    assert not node.api.get(kinds.GPU_NODE, NAME).get("spec", {}).get("approvedResets")


@pytest.mark.parametrize("quarantined", [False, True])
async def test_a_healthy_gpu_is_reset_even_where_repair_is_off(node, quarantined):
    node.set_policy(repair={"upTo": "none"})
    if quarantined:
        node.set_spec(quarantine={node.machine.uuids[0]: {"by": "test", "time": "now"}})
    outcome = await reset(node.api.client(), NAME, "0", "fan")
    assert (outcome.done, node.machine.resets(0), node.allocatable()) == (True, 1, 2 - quarantined)
    assert ("quarantined" in _describe_reset(outcome)) == quarantined
    assert node.api.events("GpuResetRequested")[0]["message"].endswith("fan")


@pytest.mark.parametrize(
    ("arrange", "state", "words"),
    [
        (lambda machine: machine.set_resettable(False), "Refused", "exit status 3"),
        (lambda machine: machine.set_reset(0, helps=False), "Succeeded", "Xid48"),
        (lambda machine: machine.set_processes(0, [4242]), "Waiting", "process 4242"),
    ],
)
async def test_a_gpu_that_does_not_come_back_is_an_error(node, arrange, state, words):
    node.machine.fault(0, "ecc")
    arrange(node.machine)
    await node.until_allocatable(1)
    outcome = await reset(node.api.client(), NAME, "0", seconds=30)
    assert (outcome.done, outcome.reset.state) == (False, state)
    with pytest.raises(GpuyardError, match=words):
        _describe_reset(outcome)


@pytest.mark.parametrize("cause", ["read-only", "pod-"])
async def test_nothing_is_requested_on_a_read_only_node_or_under_a_pod(node, cause):
    if cause == "read-only":
        passthrough.mark_read_only(node.path)
    else:
        await node.start_pod(count=2)
    await asyncio.sleep(10)
    with pytest.raises(GpuyardError, match=cause):
        await reset(node.api.client(), NAME, "0")
    assert "lastReset" not in node.status["gpus"][0]
