"""The small controllers that watch nodes: missing agents, the no-GPU label and the fault alarm."""

import asyncio

import pytest
from prometheus_client import REGISTRY

from gpuyard.api import names
from gpuyard.api.meta import find
from gpuyard.controller.health.fault_alarm import FaultAlarmController
from gpuyard.controller.node.agent_rollout import AgentRolloutController
from gpuyard.controller.node.missing_agents import MissingAgentController
from gpuyard.controller.node.no_gpu_label import NoGpuLabelController
from gpuyard.kube import kinds
from gpuyard.kube.objects import GpuNode, Node
from tests.memory import builders
from tests.memory.tasks import settle
from tests.unit.controller.single import controller_running

GPU = names.GPU_RESOURCE


def readiness(api_server):
    """The reason of node a's Ready condition, and its allocatable GPUs."""
    ready = find(api_server.get(kinds.GPU_NODE, "a", GpuNode).status.conditions, "Ready")
    return ready.reason, api_server.get(kinds.NODE, "a", Node).status.allocatable[GPU]


async def test_a_missing_agent_is_reported_once_and_its_correction_stands(
    api_server, virtual_clock
):
    node, gpu_node, _ = builders.gpu_machine("a", "t4")
    api_server.add(node, gpu_node)
    async with controller_running(MissingAgentController, api_server, virtual_clock):
        assert readiness(api_server) == ("AgentNotRunning", "0")
        api_server.patch(kinds.GPU_NODE, "a", {"status": gpu_node["status"]})
        api_server.patch(kinds.NODE, "a", {"status": node["status"]})
        await asyncio.sleep(60)
        assert readiness(api_server) == ("Offered", "1")


async def test_a_node_that_is_down_keeps_its_count(api_server, virtual_clock):
    api_server.add(*builders.gpu_machine("a", "t4", ready=False))
    async with controller_running(MissingAgentController, api_server, virtual_clock):
        assert readiness(api_server) == ("NodeDown", "1")


async def test_only_a_new_rejection_by_kubelet_zeroes_the_count(api_server, virtual_clock):
    message = f"no healthy devices present; cannot allocate unhealthy devices {GPU}, which is odd"
    status = {
        "status": {"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": message}
    }
    api_server.add(*builders.gpu_machine("a", "t4"), builders.pod("old", node="a", patch=status))
    async with controller_running(MissingAgentController, api_server, virtual_clock):
        assert readiness(api_server) == ("Offered", "1")
        api_server.add(builders.pod("new", node="a", patch=status))
        await settle()
        assert readiness(api_server) == ("Offered", "0")


@pytest.mark.parametrize(("boot", "kept"), [("first-boot", True), ("earlier-boot", False)])
async def test_the_no_gpu_label_lasts_for_one_boot(api_server, virtual_clock, boot, kept):
    api_server.add(builders.node("a", labels={names.NO_GPU_LABEL: boot}))
    async with controller_running(NoGpuLabelController, api_server, virtual_clock):
        labels = api_server.get(kinds.NODE, "a", Node).metadata.labels
    assert (names.NO_GPU_LABEL in labels) == kept


def faulty_nodes(*nodes):
    """One GpuNode for each list. An entry is the time of a GPU's fault, or None if it has none."""
    for number, times in enumerate(nodes):
        gpus = [
            {"address": str(index), "state": "Ready", "reason": "Any"}
            | ({} if time is None else {"fault": "Xid79", "faultSince": time})
            for index, time in enumerate(times)
        ]
        node, gpu_node, _ = builders.gpu_machine(f"n{number}", "t4")
        gpu_node["status"]["gpus"] = gpus
        yield from (node, gpu_node)


@pytest.mark.parametrize(
    ("nodes", "gpus"),
    [
        pytest.param(([1, 2], [3, 600, None]), 4, id="most GPUs at once"),
        pytest.param(([1, 1], [1], [None] * 11), 3, id="just over a fifth"),
        pytest.param(([1, 2], [602, 603, None]), None, id="spread over time"),
        pytest.param(([1] * 8, [None]), None, id="one machine"),
        pytest.param(([1], [1]), None, id="too few"),
        pytest.param(([1, 1], [1], [None] * 12), None, id="only a fifth"),
    ],
)
async def test_the_fault_alarm_needs_many_gpus_at_once(api_server, virtual_clock, nodes, gpus):
    api_server.add(*faulty_nodes(*nodes))
    async with controller_running(FaultAlarmController, api_server, virtual_clock):
        assert REGISTRY.get_sample_value("gpuyard_fault_alarm", {"reason": "Xid79"}) == gpus
    assert len(api_server.events("FaultAlarm")) == (2 if gpus else 0)


async def test_a_fault_alarms_event_is_retried_until_it_is_posted(api_server, virtual_clock):
    api_server.add(*faulty_nodes([1, 1], [1, 1]))
    api_server.fail(500, "create", kinds.EVENT, times=3)
    async with controller_running(FaultAlarmController, api_server, virtual_clock):
        await asyncio.sleep(3600)
    assert len(api_server.events("FaultAlarm")) == 2


@pytest.mark.parametrize(("standby_ready", "patches"), [("True", 5), ("False", 0)])
async def test_only_a_ready_standby_agent_gets_the_rollout_looked_at_again(
    api_server, virtual_clock, standby_ready, patches
):
    status = {"conditions": [{"type": "Ready", "status": standby_ready}]}
    standby = builders.agent_pod("a", patch={"metadata": {"name": "standby"}, "status": status})
    api_server.add(builders.agent_pod("a"), standby, builders.agent_pod("b"))
    async with controller_running(AgentRolloutController, api_server, virtual_clock):
        await asyncio.sleep(65)
    assert len(api_server.calls("patch", kinds.POD)) == patches
