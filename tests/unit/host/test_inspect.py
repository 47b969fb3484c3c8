"""Real nvidia-ml-py and the real children, on simulated libraries."""

import json

import pytest
from click.testing import CliRunner

from gpuyard.cli.main import main
from gpuyard.host.cuda.check import check
from gpuyard.host.inspection import inspect
from gpuyard.host.nvml.client import Nvml, NvmlTimeout
from gpuyard.sandbox.simulator.loader import scratch_machine
from gpuyard.sandbox.simulator.machine import Driver, Machine

pytestmark = pytest.mark.integration


def run(*arguments):
    return CliRunner().invoke(main, ["inspect", *arguments])


def test_an_h200_gets_the_labels_that_nvidias_discovery_gave_a_real_one(shared):
    lines = (shared / "hardware/h200-141gb/gfd-labels.txt").read_text().split()
    found = json.loads(run("--simulate", "h200-141gb:1", "-o", "json").stdout)
    assert found["labels"].pop("nvidia.com/gpu.present") == "true"
    assert found["labels"] == dict(line.split("=") for line in lines)
    assert (found["resources"], len(found["gpus"])) == ({"nvidia.com/gpu": 1}, 1)


@pytest.mark.parametrize(
    ("gpus", "status", "said"),
    [
        ("t4:1+l4:2", 0, "nvidia.com/gpu=3"),
        ("none", 1, "no NVIDIA GPU"),
        ("h100:1", 2, "h100-80gb"),
    ],
)
def test_the_exit_status_tells_usable_from_unusable_and_from_bad_usage(gpus, status, said):
    result = run("--simulate", gpus)
    assert result.exit_code == status
    assert said in result.output


@pytest.mark.parametrize(
    ("driver", "reason", "said"),
    [
        (None, "DriverMissing", "/usr/local/nvidia"),
        (Driver(loaded=False), "DriverNotLoaded", "modprobe nvidia"),
        (Driver(flavour="proprietary"), "DriverNotLoaded", "need the open module"),
        (Driver(module_version="570.211.01"), "DriverMismatch", "570.211.01"),
        (Driver(root="/opt/driver"), "DriverFilesMissing", "--driver-root"),
    ],
)
def test_with_no_usable_driver_it_says_what_it_found_and_what_is_missing(driver, reason, said):
    with scratch_machine(["b200"], driver=driver) as (root, environment):
        found = inspect(root, environment=environment)
    assert [gpu.pci_id for gpu in found.gpus] == ["10de:2901"]
    assert (found.problem.reason, found.resources, found.ok) == (reason, {}, False)
    assert said in found.problem.message


def test_a_driver_elsewhere_is_found_when_it_is_named():
    with scratch_machine(["t4"], driver=Driver(root="/opt/driver")) as (root, environment):
        assert inspect(root, driver_root="/opt/driver", environment=environment).ok


def test_a_lost_card_is_named_and_the_others_are_advertised():
    with scratch_machine(["l4"] * 3) as (root, environment):
        Machine(root).fault(1, "lost")
        found = inspect(root, environment=environment)
    assert [gpu.problem and gpu.problem.reason for gpu in found.gpus] == [None, "GpuLost", None]
    assert found.resources == {"nvidia.com/gpu": 2}


async def test_a_hanging_call_ends_at_its_deadline_and_the_next_one_works():
    with scratch_machine(["t4", "t4"]) as (root, environment):
        first, second = sorted(each.name for each in root.glob("proc/driver/nvidia/gpus/*"))
        nvml = Nvml(environment)
        await nvml.ping(first)
        Machine(root).fault(0, "hang")
        with pytest.raises(NvmlTimeout):
            await nvml.call(object, "calls.ping", first, seconds=0.2)
        assert (await nvml.describe(second)).index == 1
        nvml.close()
        await nvml.wait_closed()


@pytest.mark.parametrize(
    ("spoil", "reason", "transient"),
    [
        (lambda machine: machine.miscompute(0), "ValidationFailed", False),
        (lambda machine: machine.fail_call("cuLaunchKernel", 719), "ValidationFailed", False),
        (lambda machine: machine.fail_call("cuMemAlloc_v2", 2), "GpuBusy", True),
        (lambda machine: machine.set_fabric(ready=False), "FabricNotReady", True),
    ],
)
async def test_the_cuda_check_tells_a_fault_from_a_wait(spoil, reason, transient):
    with scratch_machine(["h100-80gb"]) as (root, environment):
        machine = Machine(root)
        assert await check(machine.uuids[0], environment) == "Simulated"
        spoil(machine)
        problem = await check(machine.uuids[0], environment)
    assert (problem.reason, problem.transient) == (reason, transient)


async def test_a_cuda_check_that_hangs_fails_at_its_deadline():
    with scratch_machine(["t4"]) as (root, environment):
        Machine(root).fault(0, "hang")
        problem = await check(Machine(root).uuids[0], environment, seconds=0.3)
    assert "did not finish" in problem.message


@pytest.mark.parametrize(
    ("driver", "reason"), [(None, "DriverMissing"), (Driver(loaded=False), "NouveauLoaded")]
)
def test_under_nouveau_only_a_host_with_no_driver_is_said_to_lack_one(driver, reason):
    with scratch_machine(["t4"], driver=driver) as (root, environment):
        Machine(root).load_module("nouveau")
        problem = inspect(root, environment=environment).problem
    assert problem.reason == reason
    assert "gpuyard host prepare" in problem.message
