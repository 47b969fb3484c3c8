"""The in-memory API server: the contract it shares with a real one, and its injected faults."""

import asyncio

import pytest

from gpuyard.kube import errors, kinds
from gpuyard.kube.informer import Informer
from gpuyard.kube.objects import GpuNode, Node
from tests.memory import builders
from tests.memory.contract import ClientContract
from tests.memory.tasks import running, settle, until


class TestMemoryServer(ClientContract):
    @pytest.fixture
    def connect(self, api_server):
        return api_server.client


async def test_a_fault_hits_only_the_chosen_requests_as_often_as_asked(api_server):
    api_server.add(builders.node("a"), builders.node("b"))
    client = api_server.client()
    api_server.fail(403, "get", kinds.NODE, name="a", times=1)
    await client.get(kinds.NODE, "b", Node)
    with pytest.raises(errors.Forbidden):
        await client.get(kinds.NODE, "a", Node)
    await client.get(kinds.NODE, "a", Node)
    assert [each.name for each in api_server.calls("get")] == ["b", "a", "a"]


async def test_a_lost_answer_costs_the_clients_deadline(api_server, virtual_clock):
    with api_server.fail(None, "create", after_write=True), pytest.raises(errors.Unreachable):
        await api_server.client().create(builders.node("a"))
    assert virtual_clock.elapsed == 30
    assert api_server.get(kinds.NODE, "a")


@pytest.mark.parametrize(("compacted", "lists"), [(False, 1), (True, 2)])
async def test_a_cache_is_stale_while_its_watch_is_stalled(api_server, compacted, lists):
    cache = Informer(api_server.client(), kinds.NODE, Node)
    async with running(cache.run()):
        await settle()
        with api_server.stalled_watches(kinds.NODE):
            api_server.add(builders.node("a"))
            await asyncio.sleep(1000)
            assert not cache.values()
            if compacted:
                api_server.compact()
        await until(cache.values)
    assert len(api_server.calls("list")) == lists


async def test_an_ended_watch_meets_a_fault_when_it_reconnects(api_server):
    cache = Informer(api_server.client(), kinds.NODE, Node)
    async with running(cache.run()):
        await settle()
        with api_server.fail(429, "watch") as fault:
            api_server.end_watches()
            api_server.add(builders.node("a"))
            await asyncio.sleep(60)
            assert fault.hits
            assert not cache.values()
        await until(cache.values)


async def test_an_unserved_kind_is_not_found(api_server):
    api_server.unserved.add(kinds.GPU_NODE)
    with pytest.raises(errors.NotFound):
        await api_server.client().list(kinds.GPU_NODE, GpuNode)


async def test_an_evicted_pod_takes_its_shutdown_time(api_server):
    api_server.pod_shutdown_seconds = 10
    api_server.add(builders.pod("p", node="a"))
    await api_server.client().evict("p", namespace="default")
    await asyncio.sleep(9)
    assert api_server.get(kinds.POD, "p")["metadata"]["deletionTimestamp"]
    await asyncio.sleep(2)
    assert api_server.get(kinds.POD, "p") is None


async def test_built_machines_agree_with_their_nodes_and_share_no_gpu(api_server):
    for name in "ab":
        api_server.add(*builders.gpu_machine(name, "h100-80gb", ("h100-80gb", {"1g.10gb": 2})))
    first, second = api_server.objects(kinds.GPU_NODE, GpuNode)
    assert first.status.resources == {"nvidia.com/gpu": 1, "nvidia.com/mig-1g.10gb": 2}
    assert api_server.get(kinds.NODE, "a", Node).status.allocatable["nvidia.com/mig-1g.10gb"] == "2"
    assert len({gpu.uuid for gpu in first.status.gpus + second.status.gpus}) == 4
