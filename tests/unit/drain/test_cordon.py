"""The taints and annotations of a hold: releasing it, or uninstalling, leaves no trace."""

from datetime import UTC, datetime

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from gpuyard.api.disruption import (
    REBOOT_TAINT,
    SCALE_DOWN_DISABLED_ANNOTATIONS,
    TAINTS,
    UPGRADE_TAINT,
    Hold,
    Reason,
)
from gpuyard.drain import cordon
from gpuyard.install import node_metadata, workloads
from gpuyard.install.options import InstallOptions
from gpuyard.kube.objects import Meta, Node, NodeSpec, Taint
from tests.memory.patches import merge_patch

HOLD = Hold(budgeted=True, since=datetime(2026, 1, 1, tzinfo=UTC))
REASONS = st.lists(st.sampled_from(Reason), unique=True)
NODES = st.builds(
    lambda annotations, cordoned: Node(
        Meta(annotations=annotations), NodeSpec((Taint("other", "", "NoExecute"),), cordoned)
    ),
    st.dictionaries(st.sampled_from([*SCALE_DOWN_DISABLED_ANNOTATIONS, "other"]), st.just("true")),
    st.booleans(),
)


def patched(node, patch, into=Node):
    plain = msgspec.json.decode(msgspec.json.encode([node, patch or {}]))
    return msgspec.convert(merge_patch(*plain), into)


def with_holds(node, reasons, hold):
    for reason in reasons:
        node = patched(node, cordon.hold_patch(node, reason, hold, {}))
    return node


@given(NODES, REASONS, st.data())
def test_holds_are_independent_and_take_back_only_their_own_marks(before, reasons, data):
    node = with_holds(before, reasons, HOLD)
    for released in data.draw(st.permutations(reasons)):
        assert cordon.holds_of(node) == dict.fromkeys(reasons, HOLD)
        taints = {TAINTS[reason] for reason in reasons if reason in TAINTS}
        assert {each.key for each in node.spec.taints} == {"other", *taints}
        if taints & {UPGRADE_TAINT, REBOOT_TAINT}:
            assert set(SCALE_DOWN_DISABLED_ANNOTATIONS) <= set(node.metadata.annotations)
        assert not cordon.changes_anything(cordon.hold_patch(node, released, HOLD, {}))
        node = with_holds(node, [released], None)
        reasons = [reason for reason in reasons if reason != released]
    assert node == before


def test_a_cordon_that_an_administrator_sets_during_an_upgrade_stays():
    node = with_holds(Node(), [Reason.DRIVER_UPGRADE], HOLD)
    node = patched(node, {"spec": {"unschedulable": True}})
    assert with_holds(node, [Reason.DRIVER_UPGRADE], None).spec == NodeSpec(unschedulable=True)


@given(NODES, REASONS)
def test_uninstall_removes_the_marks_of_every_reason(before, reasons):
    node = patched(with_holds(before, reasons, HOLD), None, node_metadata.Node)
    assert patched(node, node_metadata.removal_patch(node)) == before


def test_the_controller_can_return_to_a_node_that_it_is_upgrading_or_rebooting():
    controller = workloads.controller(InstallOptions(image="own/gpuyard:1"))
    tolerated = {each["key"] for each in controller["spec"]["template"]["spec"]["tolerations"]}
    assert {UPGRADE_TAINT, REBOOT_TAINT} <= tolerated
