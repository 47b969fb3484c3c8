"""The timing of leader election, on virtual time."""

import asyncio

import pytest

from gpuyard.kube import kinds
from gpuyard.kube.lease import LeaderElector
from gpuyard.runtime.leadership import lease_seconds_left
from tests.memory.tasks import running, settle, until


class Replica:
    """A candidate whose work takes `stop_seconds` to end once it is cancelled."""

    def __init__(self, api_server, clock, name, stop_seconds=0):
        self.started = self.lost = self.seconds_left = None
        self._clock, self._stop_seconds = clock, stop_seconds
        self._elector = LeaderElector(
            api_server.client(name), "default", "lease", name, clock=clock
        )

    async def run(self):
        await self._elector.run(self._lead, self._on_lost)

    def _on_lost(self):
        self.lost = self._clock.monotonic()

    async def _lead(self):
        self.started, self.seconds_left = self._clock.monotonic(), lease_seconds_left.get()
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(self._stop_seconds)


def holder(api_server):
    return api_server.get(kinds.LEASE, "lease")["spec"].get("holderIdentity")


@pytest.mark.parametrize("status", [None, 500])
async def test_the_loss_is_reported_five_seconds_before_a_standby_leads_however_slow_the_work_is(
    api_server, virtual_clock, status
):
    a = Replica(api_server, virtual_clock, "a", stop_seconds=90)
    b = Replica(api_server, virtual_clock, "b")
    async with running(a.run()):
        await settle()
        async with running(b.run()):
            await asyncio.sleep(100)
            assert (a.lost, b.started) == (None, None)
            assert 12 <= a.seconds_left() <= 15
            api_server.fail(status, manager="a")
            await until(lambda: b.started)
    assert 5 <= b.started - a.lost <= 7
    assert a.seconds_left() == 0


async def test_a_short_outage_does_not_end_the_term(api_server, virtual_clock):
    a = Replica(api_server, virtual_clock, "a")
    async with running(a.run()):
        await asyncio.sleep(11)
        with api_server.fail(500):
            await asyncio.sleep(6)
        await asyncio.sleep(60)
        assert a.lost is None


async def test_a_lease_in_other_hands_is_lost_at_the_next_renewal(api_server, virtual_clock):
    a = Replica(api_server, virtual_clock, "a")
    async with running(a.run()):
        await settle()
        api_server.patch(kinds.LEASE, "lease", {"spec": {"holderIdentity": "b"}})
        await asyncio.sleep(3)
        assert (a.lost - a.started, a.seconds_left()) == (3, 0)
    assert holder(api_server) == "b"


@pytest.mark.parametrize(("stop_seconds", "lost"), [(8, False), (30, True)])
async def test_a_stop_releases_the_lease_only_after_the_work_has_ended(
    api_server, virtual_clock, stop_seconds, lost
):
    a = Replica(api_server, virtual_clock, "a", stop_seconds)
    task = asyncio.create_task(a.run())
    await settle()
    task.cancel()
    await asyncio.sleep(7)
    assert holder(api_server) == "a"
    await asyncio.wait([task])
    assert (holder(api_server), bool(a.lost)) == (None, lost)
