"""A GpuPolicy's status and Events, as nodes, labels and other policies come and go."""

import asyncio

import pytest

from gpuyard.api import names
from gpuyard.controller.policy.controller import PolicyStatusController
from gpuyard.kube import kinds
from tests.memory import builders
from tests.unit.controller.single import controller_running


@pytest.fixture
async def status(api_server, virtual_clock):
    """Waits, then returns a policy's reasons by condition type, and its two counts."""

    async def status(name):
        await asyncio.sleep(2)
        policy = api_server.get(kinds.GPU_POLICY, name)
        status, generation = policy["status"], policy["metadata"]["generation"]
        assert {each["observedGeneration"] for each in status["conditions"]} == {generation}
        reasons = {each["type"]: each["reason"] for each in status["conditions"]}
        return reasons, status["nodes"], status["applied"]

    async with controller_running(PolicyStatusController, api_server, virtual_clock):
        yield status


def applied(api_server, node, policy):
    report = {"status": {"policy": {"name": policy, "generation": 1}}}
    api_server.patch(kinds.GPU_NODE, node, report)


async def test_no_gpu_nodes_is_normal_before_the_first_node_and_after_the_last(api_server, status):
    api_server.add(builders.gpu_policy("p"), builders.node("cpu"))
    assert await status("p") == ({"Ready": "NoNodes"}, 0, 0)
    api_server.add(*builders.gpu_machine("a"))
    assert await status("p") == ({"Ready": "Applying"}, 1, 0)
    applied(api_server, "a", "p")
    assert await status("p") == ({"Ready": "Applied"}, 1, 1)
    api_server.delete(kinds.NODE, "a")
    assert await status("p") == ({"Ready": "NoNodes"}, 0, 0)
    events = [(each["type"], each["reason"]) for each in api_server.events(about="p")]
    assert events == [("Normal", "NoNodes"), ("Normal", "Applied")]


async def test_a_tie_is_reported_on_both_policies_until_a_priority_breaks_it(api_server, status):
    api_server.add(*builders.gpu_machine("a"), builders.gpu_policy("p"), builders.gpu_policy("q"))
    assert await status("p") == ({"Ready": "Tied"}, 1, 0)
    assert await status("q") == ({"Ready": "Tied"}, 0, 0)
    assert "On a: p, q tie, and p is first" in api_server.events("Tied", about="q")[0]["message"]
    api_server.patch(kinds.GPU_POLICY, "q", {"spec": {"priority": 1}})
    assert await status("p") == ({"Ready": "NoNodes"}, 0, 0)
    assert await status("q") == ({"Ready": "Applying"}, 1, 0)


async def test_a_label_that_overrides_the_layout_is_reported_while_it_is_there(api_server, status):
    api_server.add(builders.gpu_policy("p", mig={"layout": "all-balanced"}))
    api_server.add(*builders.gpu_machine("a", layout="all-disabled"))
    assert await status("p") == ({"Ready": "Applying", "LayoutOverridden": "NodeLabel"}, 1, 0)
    assert [each["type"] for each in api_server.events("LayoutOverridden")] == ["Warning"]
    api_server.patch(kinds.NODE, "a", {"metadata": {"labels": {names.LAYOUT_LABEL: None}}})
    assert await status("p") == ({"Ready": "Applying"}, 1, 0)


async def test_many_nodes_that_apply_an_edit_together_cause_few_writes(api_server, status):
    nodes = [f"n{number}" for number in range(20)]
    api_server.add(*(each for name in nodes for each in builders.gpu_machine(name, "t4")))
    api_server.add(builders.gpu_policy("p"))
    for name in nodes:
        await asyncio.sleep(0.05)
        applied(api_server, name, "p")
    assert await status("p") == ({"Ready": "Applied"}, 20, 20)
    assert len(api_server.calls("patch", kinds.GPU_POLICY)) <= 4
