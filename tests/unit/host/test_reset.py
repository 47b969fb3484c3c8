"""Running the driver's nvidia-smi as a real child process, wherever the driver is installed."""

import asyncio
import os
import re
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from gpuyard.api.names import READ_ONLY
from gpuyard.errors import GpuyardError
from gpuyard.host import reset
from gpuyard.host.child import driver_environment
from gpuyard.host.driver import find_driver
from gpuyard.host.root import Root
from gpuyard.sandbox.cluster import passthrough
from gpuyard.sandbox.simulator.loader import scratch_machine
from gpuyard.sandbox.simulator.machine import Driver, Machine

pytestmark = pytest.mark.integration


@pytest.fixture
def build(tmp_path):
    """Returns a simulated machine, the UUID of its GPU, and its nvidia-smi."""
    with ExitStack() as stack:

        def build(driver_root="/"):
            path, _ = stack.enter_context(scratch_machine(["l4"], driver=Driver(root=driver_root)))
            files, machine = find_driver(path), Machine(path)
            environment = driver_environment(Root(path), files, tmp_path)
            environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
            machine.set_reset(0, seconds=0)
            return machine, machine.uuids[0], reset.NvidiaSmi(Root(path), files, environment)

        yield build


@pytest.mark.parametrize("driver_root", ["/", "/run/nvidia/driver", "/usr/local/nvidia"])
async def test_a_gpu_is_reset_once_persistence_mode_is_off(build, driver_root):
    machine, uuid, smi = build(driver_root)
    assert await smi.persistence_mode(uuid)
    with pytest.raises(reset.InUse):
        await smi.reset(uuid)
    await smi.disable_persistence(uuid)
    await smi.reset(uuid)
    await smi.restore_persistence(uuid)
    assert (machine.resets(0), machine.persistence_mode(0)) == (1, True)


async def test_the_marker_of_the_sandboxs_host_nodes_stops_every_change(build):
    machine, uuid, smi = build()
    await smi.disable_persistence(uuid)
    passthrough.mark_read_only(machine.root)
    for change in (smi.reset, smi.disable_persistence):
        with pytest.raises(reset.Refused, match=READ_ONLY):
            await change(uuid)
    assert machine.resets(0) == 0


async def test_a_program_that_names_a_loader_which_the_agent_lacks_still_runs(build):
    machine, uuid, smi = build()
    program, count = re.subn(rb"/ld-linux", b"/no-linux", Path("/bin/echo").read_bytes(), count=1)
    assert count == 1
    (machine.root / "usr/bin/nvidia-smi").write_bytes(program)
    await smi.reset(uuid)  # echo exits with 0.


async def test_a_hung_nvidia_smi_is_a_failure_and_not_a_refusal(build, monkeypatch):
    machine, uuid, smi = build()
    await smi.disable_persistence(uuid)
    machine.set_reset(0, seconds=3600)
    monkeypatch.setattr(reset, "RESET_SECONDS", 0.2)
    with pytest.raises(GpuyardError, match="did not finish") as caught:
        await smi.reset(uuid)
    assert not isinstance(caught.value, reset.Refused)
    await asyncio.sleep(0.1)  # Lets the event loop reap the killed child.


def test_a_driver_without_nvidia_smi_is_refused(build):
    machine, _, _ = build()
    (machine.root / "usr/bin/nvidia-smi").unlink()
    with pytest.raises(reset.Refused):
        reset.NvidiaSmi(Root(machine.root), find_driver(machine.root), {})


def test_a_running_reset_is_found_by_its_command_line(tmp_path):
    (tmp_path / "proc/7").mkdir(parents=True)
    (tmp_path / "proc/7/cmdline").write_text("ld.so\0nvidia-smi\0--gpu-reset\0-i\0GPU-a\0")
    assert [reset.is_being_reset(Root(tmp_path), u) for u in ("GPU-a", "GPU-b")] == [True, False]
