"""`uninstall --forget-resources`, against a kubelet that restores a resource for a while."""

import asyncio

from gpuyard.api.names import GPU_RESOURCE
from gpuyard.install import node_cleanup
from gpuyard.kube import kinds
from tests.memory import builders
from tests.memory.tasks import running

KEPT = {"nvidia.com/mig-1g.10gb": "7", "nvidia.com/hostdev": "0"}


def nvidia_resources(api_server, part):
    listed = api_server.get(kinds.NODE, "a")["status"][part]
    return {name: count for name, count in listed.items() if name.startswith("nvidia.com/")}


async def kubelet(api_server, reports):
    for _ in range(reports):
        await asyncio.sleep(10)
        zero = {GPU_RESOURCE: "0"}
        api_server.patch(kinds.NODE, "a", {"status": {"capacity": zero, "allocatable": zero}})
    await asyncio.Event().wait()


async def test_only_resources_that_no_plugin_advertises_are_removed_for_good(api_server):
    api_server.add(builders.node("a", allocatable=KEPT | {GPU_RESOURCE: "0"}))
    async with running(kubelet(api_server, reports=30)):
        assert await node_cleanup.remove_resources(api_server.client()) == []
        await asyncio.sleep(60)
    for part in ("capacity", "allocatable"):
        assert nvidia_resources(api_server, part) == KEPT


async def test_a_node_whose_kubelet_keeps_the_capacity_is_named(api_server):
    capacity = {"status": {"capacity": {GPU_RESOURCE: "2"}}}
    api_server.add(builders.node("a", allocatable={GPU_RESOURCE: "0"}, patch=capacity))
    assert await node_cleanup.remove_resources(api_server.client()) == ["a"]
    assert nvidia_resources(api_server, "capacity") == {GPU_RESOURCE: "2"}
