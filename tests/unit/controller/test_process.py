"""The controller's process: how it exits, and what it logs."""

import asyncio
import json
import signal
import sys

import pytest
from aiohttp import web

from tests.unit.kube.scripted import Server, status

pytestmark = pytest.mark.integration

# The real entry point, with work that is stuck in a thread, as a hung cloud call would be.
PROGRAM = """
import asyncio, logging, time
from gpuyard.controller import __main__ as process

async def run_controllers(informers):
    logging.getLogger("botocore").debug("a signed request")
    logging.getLogger("gpuyard.test").debug("a detail")
    await asyncio.to_thread(lambda: print("working", flush=True) or time.sleep(3600))

process.run_controllers = run_controllers
process.main()
"""


def lease(holder):
    return web.json_response({"spec": {"holderIdentity": holder, "leaseDurationSeconds": 15}})


@pytest.fixture
async def leader(tmp_path):
    """A scripted API server, and a process that has created the Lease there and begun to work."""
    server = Server()
    await server.start()
    config = {
        "current-context": "a",
        "clusters": [{"name": "a", "cluster": {"server": f"http://127.0.0.1:{server.port}"}}],
        "contexts": [{"name": "a", "context": {"cluster": "a"}}],
    }
    (path := tmp_path / "config").write_text(json.dumps(config))
    server.answer(status(404), lease("a"))
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-c", PROGRAM, f"--kubeconfig={path}", "--log-level=debug"),
        env={"POD_NAME": "a", "GPUYARD_IMAGE": "image"},
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    try:
        assert await process.stdout.readline() == b"working\n"
        yield server, process
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()
        await server.stop()


async def test_losing_the_lease_ends_the_process_with_its_threads(leader):
    server, process = leader
    server.answer(lease("b"))
    assert await asyncio.wait_for(process.wait(), 60) == 1
    logged = (await process.stderr.read()).decode()
    assert "Lost the Lease" in logged
    assert ("a detail" in logged, "a signed request" in logged) == (True, False)


async def test_sigterm_releases_the_lease_and_waits_for_no_thread(leader):
    server, process = leader
    server.answer(*(lease("a") for _ in range(20)))
    process.send_signal(signal.SIGTERM)
    assert await asyncio.wait_for(process.wait(), 60) == 0
    assert server.requests[-1].method == "PATCH"
