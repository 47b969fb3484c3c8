"""Elections on a real API server, with short terms."""

import asyncio
import secrets

import pytest

from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.connection import Connection
from gpuyard.kube.lease import LeaderElector
from tests.unit.kube.scripted import until


class Candidate:
    """While `reachable` is clear, its requests hang."""

    def __init__(self, sandbox, lease, name, history):
        self.reachable = asyncio.Event()
        self.reachable.set()
        self._real, self._name, self._history = sandbox.connection(), name, history
        self.client = Client(Connection(self._real.server, self._credentials))
        self.election = LeaderElector(self.client, "default", lease, name, seconds=3)
        self.task = asyncio.create_task(self._run())

    async def _credentials(self, refused):
        await self.reachable.wait()
        return await self._real.credentials(refused)

    async def _run(self):
        async with self.client:
            await self.election.run(self._lead)

    async def _lead(self):
        self._history.append(f"+{self._name}")
        try:
            await asyncio.Event().wait()
        finally:
            self._history.append(f"-{self._name}")


@pytest.fixture
def lease():
    return f"lease-{secrets.token_hex(4)}"


@pytest.fixture
async def race(control_plane, lease):
    """The history of terms, the leader `a`, and the standby `b`."""
    history = []
    a = Candidate(control_plane, lease, "a", history)
    await until(lambda: history)
    b = Candidate(control_plane, lease, "b", history)
    await until(lambda: not b.election.last_error)
    yield history, a, b
    for each in (a, b):
        each.reachable.set()
        each.task.cancel()
    await asyncio.wait([a.task, b.task])


async def test_a_leader_that_is_cut_off_stops_before_another_starts(race):
    history, a, _ = race
    a.reachable.clear()
    await until(lambda: "+b" in history)
    assert history == ["+a", "-a", "+b"]
    assert a.election.last_error


async def test_a_clean_stop_frees_the_lease_but_only_the_leaders(race, lease, control_plane):
    history, a, b = race
    for candidate, left in ((b, "a"), (a, "")):
        candidate.task.cancel()
        await asyncio.wait([candidate.task])
        holder = control_plane.kubectl("get", "lease", lease, "-ojsonpath={.spec.holderIdentity}")
        assert holder.stdout == left
    assert history == ["+a", "-a"]


async def test_deleting_the_lease_makes_no_second_leader(race, lease):
    history, a, b = race
    a.reachable.clear()
    await b.client.delete(kinds.LEASE, lease, namespace="default")
    await until(lambda: "+b" in history)
    assert history == ["+a", "-a", "+b"]
