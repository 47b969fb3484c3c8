"""The simulated nvidia-smi's reset and persistence mode."""

import pytest

from gpuyard.sandbox.simulator import smi
from gpuyard.sandbox.simulator.store import Store

RESET = "--gpu-reset"


def run(rig, gpu, *options):
    return smi.run(Store(str(rig.root)), [*options, "-i", rig.machine.uuids[gpu]])


def cards(rig):
    return Store(str(rig.root)).read()["cards"]


def test_a_reset_clears_one_card_and_changes_nothing_of_the_others(build):
    rig = build("a100-40gb:2")
    for gpu in range(2):
        rig.machine.partition(gpu, ["3g.20gb"])
        rig.machine.fault(gpu, "ecc")
    neighbour = cards(rig)[1]

    assert run(rig, 0, "-pm", "0")[0] == 0
    status, output = run(rig, 0, RESET)

    assert (status, "was successfully reset" in output) == (0, True)
    card = cards(rig)[0]
    assert (card["instances"], card["mig"], card["symptoms"]) == ([], True, {})
    assert (card["volatile_ecc"], card["aggregate_ecc"]) == (0, 1)
    assert cards(rig)[1] == neighbour


@pytest.mark.parametrize("holder", ["persistence", "process", "nvml", "nvidia_drm"])
def test_a_card_that_anything_has_open_is_in_use(build, holder):
    rig = build("l4:2")
    if holder != "persistence":
        run(rig, 0, "-pm", "0")
    if holder == "process":
        rig.machine.set_processes(0, [4242])
    elif holder == "nvml":
        rig.nvml()
    elif holder == "nvidia_drm":
        rig.machine.load_module(holder)
    status, output = run(rig, 0, RESET)
    assert (status, "In use by another client" in output, rig.machine.resets(0)) == (255, True, 0)


def test_an_nvml_client_that_did_not_attach_finds_no_card_and_holds_none(build):
    """As driver 580 answered on an H200."""
    rig = build("l4:2")
    nvml = rig.nvml(init=False)
    nvml.nvmlInitWithFlags(nvml.NVML_INIT_FLAG_NO_ATTACH)
    assert nvml.nvmlDeviceGetCount() == 0
    with pytest.raises(nvml.NVMLError_NotFound):
        nvml.nvmlDeviceGetHandleByPciBusId(cards(rig)[1]["address"])
    for gpu in range(2):
        run(rig, gpu, "-pm", "0")
    assert [run(rig, gpu, "-r")[0] for gpu in range(2)] == [0, 0]


def test_other_refusals_have_their_own_exit_statuses(build):
    rig = build("l4:2")
    rig.machine.fault(1, "lost")
    rig.machine.set_resettable(False)
    assert [run(rig, gpu, RESET)[0] for gpu in range(2)] == [3, 15]
    assert run(rig, 0, "--frobnicate")[0] == 2
    assert smi.run(Store(str(rig.root)), [RESET, "-i", "GPU-absent"])[0] == 6


def test_a_reset_applies_a_pending_mig_mode(build):
    rig = build("a30:1")
    with Store(str(rig.root)).edit() as state:
        state["cards"][0]["pending_mig"] = True
    rig.machine.reset(0)
    assert (cards(rig)[0]["mig"], rig.machine.persistence_mode(0)) == (True, True)


def test_a_reset_may_take_long_and_not_help(build):
    rig = build("l4:1")
    rig.machine.fault(0, "ecc")
    rig.machine.set_reset(0, helps=False, seconds=40)
    run(rig, 0, "-pm", "0")
    assert smi.duration(Store(str(rig.root)), [RESET, "-i", "0"]) == 40
    assert (run(rig, 0, RESET)[0], cards(rig)[0]["volatile_ecc"]) == (0, 1)
