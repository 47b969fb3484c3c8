"""The autoscaler does not take an NVIDIA network card for a GPU."""

import asyncio

import msgspec
import pytest

from gpuyard.api import gpunode, names
from gpuyard.api.pool import Shape
from gpuyard.controller.autoscaler.readiness import why_gpus_not_ready
from gpuyard.kube import kinds
from gpuyard.kube.objects import GpuNode, Node
from gpuyard.model.pods import PodInfo
from gpuyard.planner.scaleup import NodeGroupOption, plan_scale_up, template_node
from tests.memory import builders
from tests.unit.controller.autoscaler.test_scale_down import idle_nodes

GPU, NIC = names.GPU_RESOURCE, "nvidia.com/hostdev"


@pytest.mark.parametrize(("resource", "stays"), [(NIC, False), (GPU, True)])
async def test_a_daemon_set_keeps_an_idle_node_only_if_it_has_a_gpu(sim, resource, stays):
    async with sim:
        (node,) = await idle_nodes(sim)
        sim.api.patch(kinds.NODE, node, {"status": {"allocatable": {NIC: "1"}}})
        sim.api.add(builders.pod("daemon", {resource: 1}, node=node, owner="DaemonSet"))
        sim.edit_pool("p", min=0)
        await asyncio.sleep(60)
        assert sim.clouds["p"].machines == [node] * stays


def test_only_the_pod_that_also_wants_a_gpu_concerns_the_pools():
    shape = Shape(gpus=1, product="L4", allocatable={"pods": 9, NIC: 1})
    option = NodeGroupOption(pool="p", template=template_node("new", shape, {}, (), ()), headroom=5)
    pods = [PodInfo(key="card", requests={NIC: 1}), PodInfo(key="both", requests={NIC: 1, GPU: 1})]
    plan = plan_scale_up(pods, [], [option], 0)
    assert (list(plan.upcoming), plan.unschedulable) == (["both"], {})


@pytest.mark.parametrize(("resource", "ready"), [(NIC, False), (GPU, True)])
def test_a_node_with_another_plugin_is_ready_once_it_has_a_gpu(resource, ready):
    other = {"type": "Ready", "status": "False", "reason": gpunode.OTHER_PLUGIN, "message": "Why."}
    node = msgspec.convert(builders.node("n", allocatable={resource: "1"}), Node)
    gpu_node = msgspec.convert({"status": {"conditions": [other]}}, GpuNode)
    assert (not why_gpus_not_ready(node, gpu_node)) == ready
