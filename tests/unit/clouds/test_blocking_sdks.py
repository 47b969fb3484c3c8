"""A cloud SDK that blocks holds up no other work, and none of its writes outlives the Lease."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module

import pytest

from gpuyard.clouds.provider import Cause, CloudError
from gpuyard.runtime.clock import SYSTEM_CLOCK
from gpuyard.runtime.leadership import lease_seconds_left
from tests.clouds.pool import CloudPool
from tests.memory.server import ApiServer

pytestmark = pytest.mark.integration


@pytest.fixture(params=["eks", "aks"])
def rig(request, monkeypatch):
    with import_module(f"tests.clouds.{request.param}").rig(None) as rig:
        for name, value in rig.env.items():
            monkeypatch.setenv(name, value)
        yield rig


@pytest.fixture
def group(rig):
    return rig.foreign_group()


@pytest.fixture
async def open_pool(rig, group):
    async with ApiServer(SYSTEM_CLOCK).client() as client:
        yield lambda **changes: CloudPool("gpus", rig.spec(adopt=(group,), **changes), client)


class Hang:
    """Holds the first read or the first write that reaches the cloud, and counts the writes."""

    def __init__(self, rig, *, on_write):
        self.writes = 0
        self._on_write, self._loop = on_write, asyncio.get_running_loop()
        self.reached, self._released = asyncio.Event(), threading.Event()
        self._held = False
        rig.intercept(self._intercept)

    def _intercept(self, is_write):
        self.writes += is_write
        if is_write == self._on_write and not self._held:
            self._held = True
            self._loop.call_soon_threadsafe(self.reached.set)
            self._released.wait(60)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._released.set()


@contextmanager
def lease_with(seconds_left):
    token = lease_seconds_left.set(seconds_left)
    try:
        yield
    finally:
        lease_seconds_left.reset(token)


async def is_busy(call):
    with pytest.raises(CloudError) as raised:
        await call
    return raised.value.cause is Cause.BUSY


async def test_a_hung_pool_starves_neither_another_pool_nor_the_planner(rig, open_pool):
    # The planner runs in the loop's default executor.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    hung_pool = open_pool()
    with Hang(rig, on_write=False) as hang:
        hung = [asyncio.create_task(hung_pool.groups()) for _ in range(3)]
        await hang.reached.wait()
        assert await open_pool().groups()
        assert await asyncio.to_thread(bool, 1)
        assert not any(each.done() for each in hung)
    assert all(await asyncio.gather(*hung))


async def test_a_write_that_fails_is_not_sent_again(rig, group, open_pool):
    pool, requests = open_pool(), []
    rig.intercept(lambda is_write: requests.append(is_write) or (is_write and 500))
    assert await is_busy(pool.grow(group, 1))
    assert requests.count(True) == 1


async def test_no_write_starts_once_a_renewal_of_the_lease_is_overdue(rig, group, open_pool):
    pool, requests = open_pool(), []
    # Just before a renewal, a healthy leader has 12 of its 15 seconds left.
    with lease_with(lambda: 12):
        await pool.grow(group, 1)
    [machine] = (await pool.groups())[0].machines
    rig.fail_orders(Cause.STOCK_OUT)
    await pool.grow(group, 2)
    rig.intercept(requests.append)
    with lease_with(lambda: 8):
        assert await is_busy(pool.grow(group, 3))
        assert await is_busy(pool.cancel(group))
        assert await is_busy(pool.remove(group, machine.name))
        assert await is_busy(open_pool(max=9, scaler="cluster-autoscaler").sync_autoscaler_tags({}))
    assert set(requests) == {False}


async def test_the_lease_is_checked_after_the_reads_that_precede_a_write(rig, group, open_pool):
    seconds_left = 15
    with lease_with(lambda: seconds_left), Hang(rig, on_write=False) as hang:
        growing = asyncio.create_task(open_pool().grow(group, 1))
        await hang.reached.wait()
        seconds_left = 0
    assert await is_busy(growing)
    assert hang.writes == 0


async def test_a_cancelled_call_starts_no_write(rig, group, open_pool):
    pool = open_pool()
    with Hang(rig, on_write=False) as hang:
        growing = asyncio.create_task(pool.grow(group, 1))
        await hang.reached.wait()
        growing.cancel()
        await asyncio.wait([growing])
    # This read waits for the thread of the cancelled call.
    assert ((await pool.groups())[0].size, hang.writes) == (0, 0)


async def test_a_cancelled_call_ends_only_after_the_write_that_it_has_sent(rig, group, open_pool):
    """The controller releases its Lease as soon as its tasks have ended."""
    with Hang(rig, on_write=True) as hang:
        growing = asyncio.create_task(open_pool().grow(group, 1))
        await hang.reached.wait()
        growing.cancel()
        assert not (await asyncio.wait([growing], timeout=0.05))[0]
    with pytest.raises(asyncio.CancelledError):
        await growing
    assert (await open_pool().groups())[0].size == 1


async def test_an_unconditional_write_has_a_short_timeout(rig, group, open_pool, monkeypatch):
    await open_pool().grow(group, 1)
    [machine] = (await open_pool().groups())[0].machines
    monkeypatch.setattr("gpuyard.clouds.calls.WRITE_READ_SECONDS", 0.05)
    with Hang(rig, on_write=True):
        async with asyncio.timeout(15):
            assert await is_busy(open_pool().remove(group, machine.name))
