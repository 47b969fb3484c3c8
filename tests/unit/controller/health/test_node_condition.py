"""The condition GpuHealthy on the Node."""

import asyncio

import pytest

from gpuyard.api.meta import find
from gpuyard.api.repair import GPU_HEALTHY
from gpuyard.controller.health.node_condition import NodeConditionController
from gpuyard.install.node_cleanup import remove_condition
from gpuyard.kube import kinds
from gpuyard.kube.objects import Node
from tests.memory import builders
from tests.unit.controller.health.agents import Agents
from tests.unit.controller.single import controller_running


@pytest.fixture
def agents(api_server, virtual_clock):
    api_server.add(*builders.gpu_machine("a", "l4", "l4"), builders.node("no-gpu"))
    return Agents(api_server, virtual_clock)


def conditions(api_server, node="a"):
    return api_server.get(kinds.NODE, node, Node).status.conditions


def quarantine(agents):
    agents.fault("a")
    entry = {agents.status("a").gpus[0].uuid: {"by": "me", "time": "now"}}
    agents.api.patch(kinds.GPU_NODE, "a", {"spec": {"quarantine": entry}})


def heat(agents):
    agents.fault("a", 0, "ThermalSlowdown", "retest", ended=False)


@pytest.mark.parametrize(
    ("happen", "status", "reason"),
    [
        (lambda agents: None, "True", "NoFault"),
        (lambda agents: agents.fault("a"), "False", "GpuFault"),
        (lambda agents: agents.change("a", 0, fault="Xid79"), "False", "GpuFault"),
        (lambda agents: agents.change("a", 0, reason="ValidationFailed"), "False", "GpuFault"),
        (lambda agents: agents.change("a", 0, fault="Xid79", reason="Excluded"), "True", "NoFault"),
        (lambda agents: agents.change("a", 0, fault="PowerBrake"), "True", "GpuWarning"),
        (heat, "True", "GpuWarning"),
        (quarantine, "True", "Quarantined"),
    ],
)
async def test_only_a_gpu_that_does_not_work_makes_the_condition_false(
    api_server, virtual_clock, agents, happen, status, reason
):
    async with controller_running(NodeConditionController, api_server, virtual_clock):
        happen(agents)
        await asyncio.sleep(600)
    found = find(conditions(api_server), GPU_HEALTHY)
    assert (found.status, found.reason) == (status, reason)
    assert find(conditions(api_server), "Ready")
    assert not find(conditions(api_server, "no-gpu"), GPU_HEALTHY)
    assert len(api_server.calls("apply")) <= 2


async def test_the_transition_time_stays_while_the_status_does(api_server, virtual_clock, agents):
    async with controller_running(NodeConditionController, api_server, virtual_clock):
        seen = []
        for index in (0, 1):
            agents.fault("a", index)
            await asyncio.sleep(60)
            seen.append(find(conditions(api_server), GPU_HEALTHY))
    assert seen[0].message != seen[1].message
    assert seen[0].last_transition_time == seen[1].last_transition_time


async def test_the_condition_goes_with_the_gpu_node(api_server, virtual_clock, agents):
    async with controller_running(NodeConditionController, api_server, virtual_clock):
        assert len(conditions(api_server)) == 2
        api_server.delete(kinds.GPU_NODE, "a")
        await asyncio.sleep(60)
    assert [each.type for each in conditions(api_server)] == ["Ready"]


async def test_an_uninstall_removes_the_condition(api_server, virtual_clock, agents):
    before = conditions(api_server)
    async with controller_running(NodeConditionController, api_server, virtual_clock):
        assert conditions(api_server) != before
    await remove_condition(api_server.client(), "a")
    assert conditions(api_server) == before
