"""A pool's dealings with a cloud that misbehaves, on a clock of the test's own."""

from types import SimpleNamespace

import pytest

from gpuyard.api.pool import PoolSpec, Shape
from gpuyard.clouds.provider import Cause, CloudError, Machine, NodeGroup
from gpuyard.controller.autoscaler import cloud as module
from gpuyard.controller.autoscaler.state import PoolState
from gpuyard.kube.objects import GpuPool, Meta


class Cloud:
    poll_seconds = 5

    def __init__(self):
        self.now, self.calls, self.error = 1e6, [], None

    async def shape(self):
        return Shape(gpus=1, product="L4", allocatable={})

    async def groups(self):
        self.calls.append("groups")
        if self.error:
            raise self.error
        return [NodeGroup(name="a", size=1, machines=(Machine(name="m", provider_id="m"),))]

    async def remove(self, group, machine):
        self.calls.append(f"remove {machine}")


@pytest.fixture
def cloud(monkeypatch):
    cloud = Cloud()
    monkeypatch.setattr(module, "open_node_groups", lambda *_: cloud)
    monkeypatch.setattr(module, "time", SimpleNamespace(time=lambda: cloud.now))
    return cloud


@pytest.fixture
async def account(cloud):
    spec = PoolSpec(provider="sandbox", instance_type="l4:1", max=2)
    ledger = PoolState(GpuPool(metadata=Meta(name="p"), spec=spec), {}.get)
    account = module.CloudSync(SimpleNamespace(client=None), ledger)
    await account.read_if_due()
    return account


async def test_a_failed_read_rests_however_often_the_pool_is_looked_at(cloud, account):
    cloud.error, cloud.calls = CloudError(Cause.DENIED, "No."), []
    cloud.now += 30
    for _ in range(20):
        await account.attempt("read", account.read_if_due)
    assert (cloud.calls, account.ledger.ready.reason) == (["groups"], "AccessDenied")
    assert account.next_look() > 0


async def test_a_cloud_that_stays_busy_makes_the_pool_unready_after_two_minutes(cloud, account):
    cloud.error, scales = CloudError(Cause.BUSY, "Timed out."), []
    for _ in range(3):
        cloud.now += 50
        await account.attempt("read", account.read_if_due)
        scales.append(account.ledger.scales)
    assert scales == [True, True, False]


async def test_a_machine_that_is_used_at_the_last_moment_is_not_deleted(cloud, account):
    async def is_unused():
        return False

    assert not await account.remove(account.ledger.member("m"), is_unused)
    assert (cloud.calls, account.ledger.size) == (["groups"], 1)
