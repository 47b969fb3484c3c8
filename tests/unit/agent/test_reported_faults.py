"""What an agent with no state file learns from its GpuNode."""

import pytest
from msgspec.structs import replace

from gpuyard.agent.checkpoint import Checkpoint
from gpuyard.agent.plan.reported_faults import recover
from gpuyard.api.gpunode import GpuNodeSpec, GpuNodeStatus, GpuStatus, ManualAction
from gpuyard.api.repair import FaultStatus
from gpuyard.kube.objects import GpuNode
from gpuyard.model.faults import FaultHistory
from gpuyard.model.health import xid_fault


def recovered(fault, *, released=None, **gpu):
    gpu = {"state": "Unusable", "reason": fault, **gpu}
    status = GpuStatus(address="a", uuid="GPU-1", fault=fault, fault_since=60, **gpu)
    spec = GpuNodeSpec(released={"GPU-1": ManualAction(by="me", time=released)} if released else {})
    state = recover(
        Checkpoint(records_lost=True), GpuNode(spec=spec, status=GpuNodeStatus(gpus=(status,)))
    )
    assert not state.records_lost
    return state.fault_histories


@pytest.mark.parametrize("times", [1, 3])
@pytest.mark.parametrize("xid", [48, 64, 79, 109, 119])
def test_an_xid_takes_as_much_to_clear_as_before(xid, times):
    record = FaultHistory()
    for _ in range(times):
        record = replace(record, active_fault=None).with_fault(xid_fault(xid), "GPU 0", 60, " ")
    before = record.active_fault
    shown = {"message": before.message, "fault_needs_release": before.recovery == "service"}
    active = FaultStatus(
        reason=before.reason, since=60, needs="reset", ended_work=before.ended_work
    )
    after = recovered(before.reason, active_faults=(active,), **shown)["GPU-1"].active_fault
    # A recovered fault has been counted, since the faults before it are unknown.
    assert after == replace(before, counted=True)


def test_a_link_that_was_lost_waits_for_a_release():
    assert recovered("NvLinkDown")["GPU-1"].active_fault.recovery == "service"


def test_a_slices_fault_stays_with_that_slice():
    withheld = {"MIG-1": "Xid119", "MIG-2": "Validating"}
    assert list(recovered("Xid119", state="Ready", reason="Sliced", withheld=withheld)) == ["MIG-1"]


def test_a_fault_behind_a_driver_problem_is_kept():
    assert recovered("Xid79", reason="DriverMissing")["GPU-1"].active_fault.reason == "Xid79"


@pytest.mark.parametrize(("second", "spent"), [("00:59", True), ("01:01", False)])
def test_only_a_release_after_the_fault_can_clear_it(second, spent):
    time = f"1970-01-01T00:{second}Z"
    assert (recovered("Xid79", released=time)["GPU-1"].released == time) == spent
