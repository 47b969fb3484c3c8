import pytest

from gpuyard.clouds.registry import open_node_groups
from gpuyard.kube.errors import NotFound
from tests.clouds import aks


class NoController:
    """A cluster with no nodes and no gpuyard. tests/cluster has the real one."""

    async def get(self, kind, name, into, namespace):
        raise NotFound(f"There is no {kind.kind} {name}.", status=404)

    async def list(self, kind, into, labels=None):
        return []


@pytest.fixture
def rig(monkeypatch):
    with aks.rig(None) as rig:
        for name, value in rig.env.items():
            monkeypatch.setenv(name, value)
        yield rig
        assert not rig.azure.victims, "Azure was left to choose which machines to delete"


@pytest.fixture
def provider(rig):
    """Each call gives a new one, as after a restart of the controller."""

    def provider(name="gpu", **changes):
        pool = open_node_groups(name, rig.spec(**changes), NoController())
        pool._arm.poll_seconds = 0.01
        return pool

    return provider


@pytest.fixture
def create(provider):
    async def create(name="gpu", **changes):
        pool = provider(name, **changes)
        for step in (await pool.plan_create()).steps:
            await step.run()
        return pool

    return create
