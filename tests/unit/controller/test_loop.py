import asyncio
import itertools

import pytest
from prometheus_client import REGISTRY

from gpuyard.errors import GpuyardError
from gpuyard.runtime import workqueue as loops
from gpuyard.runtime.workqueue import WorkQueue, back_off
from tests.unit.kube.scripted import until


@pytest.fixture
async def start(request):
    tasks = []

    def start(reconcile, workers=4):
        loop = WorkQueue(request.node.name, reconcile, workers)
        tasks.append(asyncio.create_task(loop.run()))
        return loop

    yield start
    for task in tasks:
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task


async def test_a_key_added_while_it_runs_waits_and_runs_once_more_and_others_go_ahead(start):
    calls, gate = [], asyncio.Event()

    async def reconcile(key):
        calls.append(key)
        if key == "slow":
            await gate.wait()

    loop = start(reconcile)
    loop.add("slow")
    loop.add("slow")
    await until(lambda: calls)
    for key in ("slow", "slow", "other"):
        loop.add(key)
    await until(lambda: "other" in calls)
    assert calls == ["slow", "other"]
    gate.set()
    await until(lambda: len(calls) > 2)
    loop.add("last")
    await until(lambda: "last" in calls)
    assert calls == ["slow", "other", "slow", "last"]


async def test_a_returned_delay_brings_another_pass_and_add_cuts_it_short(start):
    delays = [0.001, 3600, None]

    async def reconcile(key):
        return delays.pop(0)

    loop = start(reconcile)
    loop.add("a")
    await until(lambda: delays == [None])
    loop.add("a")
    await until(lambda: not delays)


async def test_failures_are_logged_counted_and_backed_off_until_one_success(
    start, monkeypatch, caplog, request
):
    outcomes = [GpuyardError("No luck.", "Wait."), KeyError("a bug"), 0, GpuyardError("Again.")]
    streaks = []
    monkeypatch.setattr(loops, "back_off", lambda failures: streaks.append(failures) or 0)

    async def reconcile(key):
        if outcome := outcomes and outcomes.pop(0):
            raise outcome
        return 0 if outcomes else None

    start(reconcile, workers=1).add("a")
    await until(lambda: len(streaks) == 3)
    assert streaks == [1, 2, 1]
    assert [bool(record.exc_info) for record in caplog.records] == [False, True, False]
    assert "a: No luck. Wait." in caplog.text
    labels = {"loop": request.node.name}
    assert REGISTRY.get_sample_value("gpuyard_reconcile_errors_total", labels) == 3


async def test_a_long_queue_leaves_room_for_other_tasks(start):
    calls = []

    async def reconcile(key):
        calls.append(key)

    loop = start(reconcile)
    for number in range(1000):
        loop.add(str(number))
    while not calls:
        await asyncio.sleep(0)
    assert len(calls) < 100


def test_back_off_grows_to_half_a_minute_and_stays_there():
    waits = [back_off(failures) for failures in range(1, 8)]
    assert waits[0] <= 0.25
    assert all(earlier < later for earlier, later in itertools.pairwise(waits))
    assert 24 <= back_off(10**6) <= 30
