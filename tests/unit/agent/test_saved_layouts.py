"""Which slices come back when no layout is named."""

import pytest

from gpuyard.agent import saved_layouts
from gpuyard.agent.checkpoint import Checkpoint
from gpuyard.api import names
from gpuyard.model import problems
from gpuyard.model.hardware import Problem
from gpuyard.model.policy import Policy
from gpuyard.planner.node.desired import desired_config
from tests.unit.model.machines import machine

HALVES, ONE_HALF = {"3g.40gb": 2}, {"3g.40gb": 1}
REBOOT, WHOLE = "reboot", None
NO_DRIVER = Problem("DriverNotLoaded", "")


def review(state, slices, layout="", problem=None):
    hardware = machine(("h100-80gb", slices))
    hardware = hardware.failed(problem) if problem else hardware
    intent = desired_config(
        hardware, [], {names.LAYOUT_LABEL: layout} if layout else {}, {}, Policy()
    )
    wanted = saved_layouts.review(hardware, intent, state).wanted
    return next((each.slices for each in wanted.values()), None)


@pytest.mark.parametrize(
    ("seen", "restored"),
    [
        pytest.param([HALVES, REBOOT, {}], HALVES, id="MIG stays on"),
        pytest.param([HALVES, REBOOT, WHOLE], HALVES, id="MIG goes off"),
        pytest.param([REBOOT, {}, ONE_HALF], HALVES, id="half restored"),
        pytest.param([REBOOT, {}, HALVES], None, id="all restored"),
        pytest.param([REBOOT, {}, HALVES, REBOOT, {}], HALVES, id="twice"),
        pytest.param([NO_DRIVER, {}], HALVES, id="the driver is reloaded"),
        pytest.param([{}, REBOOT, {}], None, id="removed by hand"),
        pytest.param([problems.RELEASED, WHOLE], None, id="removed in maintenance"),
        pytest.param([ONE_HALF, REBOOT, {}], ONE_HALF, id="changed by hand"),
        pytest.param([REBOOT, ONE_HALF], None, id="cut by a boot script"),
    ],
)
def test_only_slices_that_a_reboot_or_the_driver_destroyed_are_restored(seen, restored):
    state = Checkpoint(boot_id="first")
    wanted = review(state, HALVES, "all-3g.40gb")
    for each in seen:
        if each == REBOOT:
            state.boot_id += " again"
        elif isinstance(each, Problem):
            review(state, HALVES, problem=each)
        else:
            wanted = review(state, each)
    assert wanted == restored


def test_a_named_layout_wins_and_all_disabled_ends_the_restoring():
    state = Checkpoint(boot_id="first")
    review(state, HALVES, "all-3g.40gb")
    state.boot_id = "second"
    assert review(state, WHOLE, "all-disabled") == {}
    state.boot_id = "third"
    assert review(state, WHOLE) is None


def test_a_card_that_no_layout_has_cut_is_left_alone():
    state = Checkpoint(boot_id="first")
    review(state, HALVES)
    state.boot_id = "second"
    assert review(state, {}) is None
