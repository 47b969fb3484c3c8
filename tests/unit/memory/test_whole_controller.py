"""All of the controller's loops at once, on the in-memory tier."""

import asyncio
import logging

from gpuyard.api import names
from gpuyard.api.meta import find
from gpuyard.controller.manager import run_controllers
from gpuyard.controller.state.informers import Informers
from gpuyard.kube import kinds
from gpuyard.kube.lease import LeaderElector
from gpuyard.kube.objects import GpuNode
from tests.memory import builders
from tests.memory.tasks import running, until


async def test_ten_minutes_with_a_waiting_pod_and_a_lost_agent(api_server, virtual_clock, caplog):
    api_server.add(*builders.gpu_machine("a", ("h100-80gb", {}), layout="on-demand"))
    api_server.add(*builders.gpu_machine("b", "h100-80gb"))
    client = api_server.client(names.CONTROLLER)
    election = LeaderElector(client, names.NAMESPACE, names.CONTROLLER, "replica")

    def gpu_node(name):
        return api_server.get(kinds.GPU_NODE, name, GpuNode)

    async with running(election.run(lambda: run_controllers(Informers(client, builders.IMAGE)))):
        api_server.add(builders.pod("p", {"nvidia.com/mig-3g.40gb": 1}))
        (wanted,) = (await until(lambda: gpu_node("a").spec.on_demand)).values()
        assert wanted.slices == {"3g.40gb": 1}
        api_server.delete(kinds.POD, "p")
        await asyncio.sleep(300)
        api_server.delete(kinds.POD, f"{names.AGENT}-b", namespace=names.NAMESPACE, force=True)
        await asyncio.sleep(300)

    reasons = [find(gpu_node(name).status.conditions, "Ready").reason for name in "ab"]
    assert reasons == ["Offered", "AgentNotRunning"]
    assert api_server.get(kinds.NODE, "b")["status"]["allocatable"]["nvidia.com/gpu"] == "0"
    assert len(api_server.calls("patch", kinds.LEASE)) >= 600 / 3
    assert (
        len(api_server.calls("list", kinds.NODE)) == 1 < len(api_server.calls("watch", kinds.NODE))
    )
    assert not [each for each in caplog.records if each.levelno >= logging.ERROR]
