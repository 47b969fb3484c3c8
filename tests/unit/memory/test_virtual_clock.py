import asyncio
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuyard.runtime.clock import SYSTEM_CLOCK
from tests.memory.tasks import running, until


async def test_sleeps_timeouts_and_both_times_move_together(virtual_clock):
    wall, monotonic = virtual_clock.time(), SYSTEM_CLOCK.monotonic()
    await asyncio.sleep(86400)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(asyncio.Event().wait(), 600)
    assert virtual_clock.time() - wall == SYSTEM_CLOCK.monotonic() - monotonic == 87000
    virtual_clock.step_wall_time(-87000)
    assert (virtual_clock.time(), virtual_clock.elapsed) == (wall, 87000)


async def test_time_waits_for_a_thread(virtual_clock):
    await asyncio.wait_for(asyncio.to_thread(time.sleep, 0.05), 0.001)
    assert virtual_clock.elapsed == 0


async def test_a_thread_sleeps_on_virtual_time_and_outlives_its_timeout(virtual_clock):
    finished = []

    def slow():
        virtual_clock.sleep_in_thread(90)
        time.sleep(0.02)
        finished.append(virtual_clock.elapsed)

    with pytest.raises(TimeoutError):
        await asyncio.wait_for(asyncio.to_thread(slow), 5)
    await asyncio.sleep(600)
    assert finished == [90]


async def test_a_job_can_queue_behind_a_sleeping_thread(virtual_clock):
    run = asyncio.get_running_loop().run_in_executor
    with ThreadPoolExecutor(1) as pool:
        await asyncio.gather(*(run(pool, virtual_clock.sleep_in_thread, 60) for _ in range(2)))
    assert virtual_clock.elapsed == 120


async def test_time_moves_on_without_a_hung_thread(virtual_clock):
    virtual_clock.patience, release = 0.02, threading.Event()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(asyncio.to_thread(release.wait), 600)
    release.set()


async def test_time_waits_for_a_server_on_the_same_loop(virtual_clock):
    async def echo(reader, writer):
        writer.write(await reader.readexactly(1 << 20))
        writer.close()

    async with await asyncio.start_server(echo, "127.0.0.1", 0) as server, asyncio.timeout(1):
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        writer.write(bytes(1 << 20))
        assert len(await reader.read()) == 1 << 20
        writer.close()
    assert virtual_clock.elapsed == 0


async def test_paused_time_waits_for_a_peer_in_another_thread(virtual_clock):
    ours, theirs = socket.socketpair()
    with ours, theirs, virtual_clock.paused():
        ours.setblocking(False)
        threading.Timer(0.02, theirs.send, [b"x"]).start()
        assert await asyncio.wait_for(asyncio.get_running_loop().sock_recv(ours, 1), 1) == b"x"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
async def test_time_waits_for_a_child_that_computes_but_not_for_one_that_idles(virtual_clock):
    program, pipe = "print(sum(range(10**6)), flush=True); input()", asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-Sc", program, stdin=pipe, stdout=pipe
    )
    assert await asyncio.wait_for(child.stdout.readline(), 1) == b"499999500000\n"
    await asyncio.sleep(600)
    await asyncio.wait_for(child.communicate(b"\n"), 1)
    assert virtual_clock.elapsed == 600


async def test_spinning_until_a_moment_has_passed_ends(virtual_clock):
    while not virtual_clock.elapsed > 0:
        await asyncio.sleep(0)
    assert virtual_clock.elapsed < 0.001


async def test_a_failing_background_task_fails_the_test(virtual_clock):
    async def failing():
        await asyncio.sleep(5)
        raise KeyError

    with pytest.raises(KeyError):
        async with running(failing()):
            await asyncio.sleep(10)
    with pytest.raises(AssertionError):
        await until(lambda: False)
