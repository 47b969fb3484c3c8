"""The work queue's ordering, retries and deadline, on virtual time."""

import asyncio
import itertools
from contextlib import suppress

import pytest
from prometheus_client import REGISTRY

from gpuyard.errors import GpuyardError
from gpuyard.runtime.workqueue import WorkQueue, stuck_reconciles
from tests.memory.tasks import settle, until


@pytest.fixture
async def start(request, virtual_clock):
    tasks = []

    def start(reconcile, workers=4, **options):
        queue = WorkQueue(request.node.name, reconcile, workers, **options)
        tasks.append(asyncio.create_task(queue.run()))
        return queue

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

    queue = start(reconcile)
    queue.add("slow")
    queue.add("slow")
    await settle()
    for key in ("slow", "slow", "other"):
        queue.add(key)
    await settle()
    assert calls == ["slow", "other"]
    gate.set()
    await asyncio.sleep(60)
    assert calls == ["slow", "other", "slow"]


async def test_a_returned_delay_brings_another_reconcile_and_add_cuts_it_short(start):
    delays = [10, 3600, None]

    async def reconcile(key):
        return delays.pop(0)

    queue = start(reconcile)
    queue.add("a")
    await asyncio.sleep(60)
    assert delays == [None]
    queue.add("a")
    await settle()
    assert not delays


async def test_failures_are_logged_counted_and_backed_off_until_one_success(
    start, caplog, request, virtual_clock
):
    known = GpuyardError("No luck.", "Wait.")
    outcomes, times = [known, KeyError("a bug"), *[known] * 8, None, known, None], []

    async def reconcile(key):
        times.append(virtual_clock.monotonic())
        if outcome := outcomes.pop(0):
            raise outcome
        return 0 if outcomes else None

    start(reconcile).add("a")
    await until(lambda: not outcomes)
    waits = [later - earlier for earlier, later in itertools.pairwise(times)]
    longest = [0.25, 0.5, 1, 2, 4, 8, 16, 30, 30, 30, 0, 0.25]
    assert waits == [pytest.approx(0.9 * each, abs=0.1 * each + 1e-3) for each in longest]
    assert [bool(record.exc_info) for record in caplog.records[:3]] == [False, True, False]
    assert "a: No luck. Wait." in caplog.text
    labels = {"loop": request.node.name}
    assert REGISTRY.get_sample_value("gpuyard_reconcile_errors_total", labels) == 11


async def test_a_long_queue_leaves_room_for_other_tasks(start):
    calls = []

    async def reconcile(key):
        calls.append(key)

    queue = start(reconcile)
    for number in range(1000):
        queue.add(str(number))
    while not calls:
        await asyncio.sleep(0)
    assert len(calls) < 100


async def test_a_hung_reconcile_frees_its_worker_and_only_repeats_fail_the_liveness_check(start):
    calls, gate = [], asyncio.Event()

    async def reconcile(key):
        calls.append(key)
        if key == "hung":
            await gate.wait()

    queue = start(reconcile, workers=1)
    queue.add("hung")
    queue.add("other")
    await asyncio.sleep(299)
    assert calls == ["hung"]
    await asyncio.sleep(2)
    assert calls == ["hung", "other", "hung"]
    await asyncio.sleep(590)
    assert not stuck_reconciles()
    await asyncio.sleep(20)
    assert f"{queue.name} hung" in stuck_reconciles()
    gate.set()
    await settle()
    assert not stuck_reconciles()


async def test_a_reconcile_that_ignores_its_cancellation_fails_the_liveness_check(start):
    async def reconcile(key):
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        await asyncio.Event().wait()

    start(reconcile).add("a")
    await asyncio.sleep(359)
    assert not stuck_reconciles()
    await asyncio.sleep(2)
    assert stuck_reconciles()


async def test_slow_work_long_waits_and_endless_errors_all_pass_the_liveness_check(start, caplog):
    async def reconcile(key):
        if key == "outage":
            raise TimeoutError
        if key == "slow cloud call":
            await asyncio.sleep(290)
        return 60

    queue = start(reconcile)
    for key in ("drain", "slow cloud call", "outage"):
        queue.add(key)
    for _ in range(60):
        await asyncio.sleep(30)
        assert not stuck_reconciles()
    assert "cancelled" not in caplog.text
