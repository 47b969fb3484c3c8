import asyncio
import os
import signal
import sys

import pytest

from gpuyard.api.mig import MigConfig
from gpuyard.api.names import READ_ONLY
from gpuyard.errors import GpuyardError
from gpuyard.host import reslice
from gpuyard.host.nvml.client import Nvml
from gpuyard.model.layouts import built_ins
from gpuyard.model.profiles import slice_counts
from gpuyard.planner.mig.changes import plan

pytestmark = pytest.mark.integration

OFF = MigConfig(mig=False)
# From MIG off and back, this takes every kind of write, and one that is not safe to repeat blindly.
SPLIT = MigConfig(mig=True, slices={"1c.4g.24gb": 2})
TWO = MigConfig(mig=True, slices={"1g.6gb": 2})
INSUFFICIENT_RESOURCES, NO_PERMISSION = 23, 4

DIES_AFTER_ONE_WRITE = """
import asyncio, os, signal, sys
from pathlib import Path
import msgspec
from gpuyard.api.mig import MigConfig
from gpuyard.host import reslice
from gpuyard.host.nvml.client import Nvml
from gpuyard.host.pci import pci_devices
from gpuyard.host.root import Root
from gpuyard.model.hardware import Card
from gpuyard.planner.mig.changes import plan

class Fatal(Nvml):
    async def call(self, into, function, *arguments, **deadline):
        answer = await super().call(into, function, *arguments, **deadline)
        if function.startswith("mig."):
            os.kill(os.getpid(), signal.SIGKILL)
        return answer

async def main(root, wanted, nvml):
    pci = pci_devices(root)[-1]
    card = Card(pci, await nvml.describe(pci.address))
    await reslice.apply(root, nvml, card, plan(card.gpu, wanted).steps)
    await reslice.release(nvml)

wanted = msgspec.json.decode(sys.argv[2], type=MigConfig)
asyncio.run(main(Root(Path(sys.argv[1])), wanted, Fatal({})))
"""


def assert_cut(gpu, wanted):
    assert (gpu.mig_enabled, gpu.mig_pending) == (wanted.mig, False)
    assert slice_counts(gpu) == wanted.slices
    assert all(instance.slices for instance in gpu.instances)


def hold(host, pid, name, node):
    """Put a process that has `node` open into the machine's /proc, until the next write."""
    (host.root / f"/proc/{pid}/fd").mkdir(parents=True)
    (host.root / f"/proc/{pid}/fd/3").symlink_to(node)
    (host.root / f"/proc/{pid}/comm").write_text(name + "\n")


async def test_a_child_killed_before_it_answers_any_write_does_no_harm(host):
    class Unlucky(Nvml):
        async def _exchange(self, function, arguments, seconds, **rest):
            reply = await super()._exchange(function, arguments, seconds, **rest)
            if function.startswith("mig.") and (function, arguments) not in killed:
                killed.append((function, arguments))
                await reslice.release(self)
                raise EOFError
            return reply

    killed = []
    machine = host("a30")
    machine.nvml = Unlucky(machine.environment)
    for wanted in (SPLIT, OFF):
        await machine.change(wanted)
        assert_cut(await machine.gpu(), wanted)
    assert len(killed) == 8


async def test_a_caller_killed_after_each_write_still_gets_there(host):
    machine = host("a30")
    for wanted, text in ((SPLIT, '{"mig":true,"slices":{"1c.4g.24gb":2}}'), (OFF, '{"mig":false}')):
        for _ in range(4):
            caller = await asyncio.create_subprocess_exec(
                *(sys.executable, "-c", DIES_AFTER_ONE_WRITE, machine.root.path, text),
                env=os.environ | machine.environment,
                stderr=asyncio.subprocess.PIPE,
            )
            # Its child shares this pipe, so the end of it means that both are gone.
            _, errors = await caller.communicate()
            assert caller.returncode == -signal.SIGKILL, errors
        assert_cut(await machine.gpu(), wanted)
        await reslice.release(machine.nvml)


async def test_a_slice_is_added_beside_a_busy_one(host):
    machine = host("a30")
    [busy] = machine.machine.partition(0, ["1g.6gb"])
    machine.machine.set_processes(0, [41], device=busy)
    assert len((await machine.change(TWO)).steps) == 2
    assert_cut(await machine.gpu(), TWO)
    assert await reslice.users(machine.nvml, await machine.card()) == {busy: [41]}


async def test_a_slice_that_became_busy_after_planning_is_spared(host):
    machine = host("a30")
    [late] = machine.machine.partition(0, ["4g.24gb"])
    card = await machine.card()
    machine.machine.set_processes(0, [41], device=late)
    for wanted in (TWO, OFF):
        with pytest.raises(reslice.Blocked, match="process 41"):
            await reslice.apply(machine.root, machine.nvml, card, plan(card.gpu, wanted).steps)
    assert await machine.card() == card


async def test_a_mode_that_stays_pending_asks_for_a_reboot_and_can_be_set_back(host):
    machine = host("a30")
    machine.machine.set_resettable(False)
    with pytest.raises(reslice.NeedsReboot, match="turn MIG on only when it is reset"):
        await machine.change(TWO)
    gpu = await machine.gpu()
    assert (gpu.mig_enabled, gpu.mig_pending) == (False, True)
    await machine.change(OFF)
    assert_cut(await machine.gpu(), OFF)

    with pytest.raises(reslice.NeedsReboot):
        await machine.change(TWO)
    machine.machine.boot()
    await machine.change(TWO)
    assert_cut(await machine.gpu(), TWO)


async def test_a_card_that_cannot_be_reset_keeps_its_mode_and_stays_usable(host):
    machine = host("a30")
    machine.machine.partition(0, ["1g.6gb"] * 2)
    machine.machine.set_resettable(False)
    assert (await machine.change(TWO)).done
    with pytest.raises(reslice.NeedsReboot, match="has no slices until then"):
        await machine.change(OFF)
    await machine.change(TWO)
    assert_cut(await machine.gpu(), TWO)


async def test_hidden_holders_are_named_before_any_slice_is_given_up(host):
    machine = host("a30")
    machine.machine.partition(0, ["1g.6gb"] * 2)
    (machine.root / "/sys/module/nvidia_drm").mkdir()
    hold(machine, 7, "Xorg", "/dev/nvidia0")
    hold(machine, 8, "nvidia-persiste", "/dev/nvidia0")
    hold(machine, 9, "elsewhere", "/dev/nvidia10")
    with pytest.raises(
        reslice.Blocked, match=r"by process 7 \(Xorg\), the kernel module nvidia_drm\."
    ):
        await machine.change(OFF)
    assert_cut(await machine.gpu(), TWO)


async def test_the_display_module_is_no_obstacle_to_a_card_that_needs_no_reset(host):
    machine = host("h100-80gb")
    (machine.root / "/sys/module/nvidia_drm").mkdir()
    await machine.change(MigConfig(mig=True))
    assert (await machine.gpu()).mig_enabled


@pytest.mark.parametrize("model", ["a30", "h100-80gb"])
async def test_a_holder_that_only_the_driver_sees_blocks_until_it_lets_go(host, model):
    machine = host(model)
    wanted = built_ins(await machine.gpu())["all-balanced"]
    other = Nvml(machine.environment)
    await other.versions()
    try:
        with pytest.raises(reslice.Blocked, match="another client of the driver"):
            await machine.change(wanted)
    finally:
        await reslice.release(other)
    await machine.change(wanted)
    assert_cut(await machine.gpu(), wanted)


async def test_an_instance_whose_slice_cannot_be_made_is_removed(host):
    machine = host("a30")
    machine.machine.partition(0, [])
    machine.machine.fail_call(
        "nvmlGpuInstanceCreateComputeInstance", INSUFFICIENT_RESOURCES, times=1
    )
    with pytest.raises(GpuyardError, match=r"could not create the slice 1g\.6gb at \d: Insuff"):
        await machine.change(TWO)
    assert (await machine.gpu()).instances == ()
    await machine.change(TWO)
    assert_cut(await machine.gpu(), TWO)


async def test_a_write_that_hangs_ends_at_its_deadline(host, monkeypatch):
    machine = host("a30")
    machine.machine.partition(0, [])
    machine.machine.delay_call("nvmlGpuInstanceCreateComputeInstance", 600, times=1)
    card = await machine.card()
    instance, part, *_ = plan(card.gpu, TWO).steps
    await reslice.apply(machine.root, machine.nvml, card, [instance])
    with monkeypatch.context() as patch:
        patch.setattr(reslice, "WRITE_SECONDS", 0.2)
        with pytest.raises(GpuyardError, match="no answer"):
            await reslice.apply(machine.root, machine.nvml, card, [part])
    machine.machine.restore_calls()
    await machine.change(TWO)
    assert_cut(await machine.gpu(), TWO)


async def test_nothing_is_changed_without_the_right_to(host):
    machine = host("a30")
    machine.machine.fail_call("nvmlDeviceSetMigMode", NO_PERMISSION, times=1)
    with pytest.raises(GpuyardError, match="as root"):
        await machine.change(TWO)
    (machine.root / "/etc/gpuyard").mkdir(parents=True)
    (machine.root / READ_ONLY).touch()
    with pytest.raises(GpuyardError, match="/etc/gpuyard/read-only"):
        await machine.change(TWO)
    assert_cut(await machine.gpu(), OFF)


async def test_the_simulated_nvidia_smi_lists_the_slices_whose_nodes_it_sees(host, tmp_path):
    machine = host("a30")
    await machine.change(TWO)
    gpu = await machine.gpu()
    uuid, minors = reslice.capability_minors(machine.root, gpu).popitem()
    (tmp_path / "nvidia-caps").mkdir()
    for name in ("nvidiactl", "nvidia0", *(f"nvidia-caps/nvidia-cap{minor}" for minor in minors)):
        (tmp_path / name).symlink_to("/dev/null")
    script = machine.root.read("/usr/bin/nvidia-smi").replace("/dev/", f"{tmp_path}/")
    smi = await asyncio.create_subprocess_exec("sh", "-c", script, stdout=asyncio.subprocess.PIPE)
    assert (await smi.communicate())[0].decode().splitlines() == [
        f"GPU 0: NVIDIA A30 (UUID: {gpu.uuid})",
        f"  MIG 1g.6gb      Device  0: (UUID: {uuid})",
    ]
