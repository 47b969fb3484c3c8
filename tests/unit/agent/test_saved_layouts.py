"""Which slices come back when no layout is named."""

import pytest
from msgspec.structs import replace

from gpuyard.agent.checkpoint import Checkpoint
from gpuyard.agent.plan.saved_layouts import restore_lost_layouts
from gpuyard.agent.problem_source import with_source
from gpuyard.api import names
from gpuyard.api.gpunode import GpuNodeSpec
from gpuyard.model import problems
from gpuyard.model.hardware import Problem
from gpuyard.model.policy import Policy
from gpuyard.planner.node.desired import desired_config
from tests.unit.model.machines import machine

HALVES, ONE_HALF = {"3g.40gb": 2}, {"3g.40gb": 1}
REBOOT, WHOLE = "reboot", None
NO_DRIVER = Problem("DriverNotLoaded", "")


class Node:
    """A node's checkpoint through a series of scans and reboots."""

    def __init__(self):
        self.saved = Checkpoint(boot_id="first")

    def reboot(self):
        self.saved = replace(self.saved, boot_id=f"{self.saved.boot_id} again")

    def scan(self, slices, layout="", problem=None):
        """Returns the slices that the agent wants on a GPU that has `slices`."""
        hardware = machine(("h100-80gb", slices))
        hardware = hardware.failed(problem) if problem else hardware
        labels = {names.LAYOUT_LABEL: layout} if layout else {}
        selected = desired_config(hardware, [], labels, {}, Policy())
        config, layouts = restore_lost_layouts(hardware, selected, GpuNodeSpec(), self.saved)
        self.saved = replace(self.saved, saved_layouts=layouts)
        return next((each.slices for each in config.mig_configs.values()), None)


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
        pytest.param(
            [with_source(problems.RELEASED, "handover"), WHOLE], None, id="removed in maintenance"
        ),
        pytest.param([ONE_HALF, REBOOT, {}], ONE_HALF, id="changed by hand"),
        pytest.param([REBOOT, ONE_HALF], None, id="partitioned by a boot script"),
    ],
)
def test_only_slices_that_a_reboot_or_the_driver_destroyed_are_restored(seen, restored):
    node = Node()
    wanted = node.scan(HALVES, "all-3g.40gb")
    for each in seen:
        if each == REBOOT:
            node.reboot()
        elif isinstance(each, Problem):
            node.scan(HALVES, problem=each)
        else:
            wanted = node.scan(each)
    assert wanted == restored


def test_a_named_layout_wins_and_all_disabled_ends_the_restoring():
    node = Node()
    node.scan(HALVES, "all-3g.40gb")
    node.reboot()
    assert node.scan(WHOLE, "all-disabled") == {}
    node.reboot()
    assert node.scan(WHOLE) is None


def test_a_card_that_no_layout_has_partitioned_is_left_alone():
    node = Node()
    node.scan(HALVES)
    node.reboot()
    assert node.scan({}) is None
