import pytest

from gpuyard.api import names
from gpuyard.api.gpunode import POLICY_APPLIED, AppliedPolicy, GpuNodeStatus, LayoutStatus
from gpuyard.api.meta import condition
from gpuyard.controller.policy.status import node_statuses, summarize
from gpuyard.model.policy import PolicyMatch, read_policy

POLICY = read_policy("p", 2, {"mig": {"layout": "all-balanced"}})


def report(generation=2, refusal="", state="success", layout="all-balanced"):
    return GpuNodeStatus(
        policy=AppliedPolicy(name="p", generation=generation),
        conditions=(condition(POLICY_APPLIED, not refusal, "Some", refusal),),
        layout=LayoutStatus(name=layout, state=state, message="Because."),
    )


def status_of(*reports, labels=None):
    nodes = {
        f"n{number}": node_statuses(PolicyMatch(POLICY), labels or {}, each)["p"]
        for number, each in enumerate(reports)
    }
    return summarize(POLICY, nodes)


@pytest.mark.parametrize(
    ("second", "applied", "holds", "reason", "message"),
    [
        (report(), 2, "True", "Applied", "generation 2"),
        (report(1), 1, "False", "Applying", "On n1: The agent has not"),
        (GpuNodeStatus(), 1, "False", "Applying", "On n1: The agent has not"),
        (report(1, "No such slice."), 1, "False", "Refused", "On n1: No such slice."),
        (report(state="pending"), 2, "False", "Applying", "all-balanced is pending. Because."),
        (report(state="failed"), 2, "False", "Refused", "On n1: Because."),
    ],
)
def test_ready_tells_of_the_node_that_is_furthest_behind(second, applied, holds, reason, message):
    status = status_of(report(), second)
    [ready] = status.conditions
    assert (status.nodes, status.applied, ready.status, ready.reason) == (2, applied, holds, reason)
    assert message in ready.message


def test_a_label_that_overrides_the_layout_is_reported_and_its_failure_is_not_the_policys():
    labels = {names.LAYOUT_LABEL: "all-disabled"}
    failed = report(state="failed", layout="all-disabled")
    ready, overridden = status_of(failed, labels=labels).conditions
    assert ready.status == "True"
    assert (overridden.type, overridden.status) == ("LayoutOverridden", "True")
    assert "On n0: all-disabled replaces all-balanced." in overridden.message


def test_a_label_that_agrees_with_the_policy_overrides_nothing():
    assert len(status_of(report(), labels={names.LAYOUT_LABEL: "all-balanced"}).conditions) == 1


def test_a_thousand_refusals_make_a_short_message_that_starts_with_the_commonest():
    own = [report(1, f"Cause {number}. " * 500) for number in range(400)]
    [ready] = status_of(*own, *[report(1, "The usual.")] * 600).conditions
    assert ready.message.startswith("On n400, n401, n402 and 597 more: The usual.")
    assert ready.message.endswith("and 395 more.")
    assert len(ready.message) < 2000
