"""`doctor` names a node that has held the disruption budget for a long time."""

import json

import pytest

from gpuyard.api.disruption import HOLDS_ANNOTATION
from gpuyard.api.meta import timestamp
from gpuyard.diagnose.doctor import cluster
from gpuyard.planner.disruption import STUCK_SECONDS
from tests.memory import builders


@pytest.mark.parametrize(
    ("age", "budgeted", "reported"),
    [(2 * STUCK_SECONDS, True, True), (2 * STUCK_SECONDS, False, False), (60, True, False)],
)
async def test_a_stuck_holder_is_named_even_if_it_is_down(
    api_server, virtual_clock, age, budgeted, reported
):
    hold = {"MigReboot": {"budgeted": budgeted, "since": timestamp(virtual_clock.time() - age)}}
    patch = {"metadata": {"annotations": {HOLDS_ANNOTATION: json.dumps(hold)}}}
    api_server.add(*builders.gpu_machine("a", ready=False, patch=patch))
    checks = await cluster.examine(api_server.client())
    stuck = [each for check in checks for each in check.findings if "MigReboot" in each.message]
    expected = [("DisruptionStuck", ("a",), True)] * reported
    assert [(each.reason, each.where, each.problem) for each in stuck] == expected
