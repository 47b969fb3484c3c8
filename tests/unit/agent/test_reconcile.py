"""The reconcile as a pure function, with no agent around it."""

import copy

import pytest
from msgspec.structs import replace

from gpuyard.agent.backend import BackendState
from gpuyard.agent.checkpoint import Checkpoint
from gpuyard.agent.observed import (
    CheckOutcome,
    ClusterObjects,
    NewXids,
    Observed,
    RetestOutcome,
    Scan,
    XidFault,
)
from gpuyard.agent.reconcile import reconcile
from gpuyard.api import names
from gpuyard.api.gpunode import GpuNodeSpec
from gpuyard.kube.objects import GpuNode
from gpuyard.model.health import HealthSample, xid_fault
from tests.unit.model.machines import machine

HARDWARE = machine("a30")
(CARD,) = HARDWARE.cards
UUID = CARD.gpu.uuid
XID = XidFault(UUID, "GPU 0", xid_fault(109))


def observe(labels=None, spec=None, hardware=HARDWARE, **changes):
    observed = Observed(
        time=100,
        scan=Scan(hardware=hardware, health_samples={CARD.pci.address: HealthSample()}),
        cluster=ClusterObjects(
            node_labels=labels or {}, gpu_node=GpuNode(spec=spec or GpuNodeSpec())
        ),
        backend=BackendState(allocations=()),
    )
    return replace(observed, **changes)


def test_a_reconcile_changes_no_argument_and_can_be_repeated():
    observed = observe({names.LAYOUT_LABEL: "all-1g.6gb"}, xids=NewXids(faults=(XID,)))
    saved = Checkpoint(records_lost=True)
    before = copy.deepcopy((observed, saved))
    desired = reconcile(observed, saved)
    assert (observed, saved) == before
    assert reconcile(observed, desired.checkpoint) == desired


@pytest.mark.parametrize(
    ("backend", "may_start"),
    [
        (BackendState(allocations=()), True),
        (BackendState(allocations=(), in_service=frozenset({UUID})), False),
        (BackendState(allocations=None), False),
    ],
)
def test_a_gpu_is_partitioned_only_when_no_pod_can_have_it(backend, may_start):
    desired = reconcile(observe({names.LAYOUT_LABEL: "all-1g.6gb"}, backend=backend), Checkpoint())
    assert desired.mig_changes[CARD.pci.address].may_start == may_start
    assert not desired.devices.devices


@pytest.mark.parametrize(("version", "healthy"), [(HARDWARE.driver.version, True), ("1.0", False)])
def test_a_cuda_check_counts_only_under_its_own_driver(version, healthy):
    desired = reconcile(observe(checks={UUID: CheckOutcome(version, "Passed")}), Checkpoint())
    assert [device.healthy for device in desired.devices.devices] == [healthy]
    assert (UUID in desired.checkpoint.validations) == healthy


@pytest.mark.parametrize("new_xids", [(), (XID,)])
def test_an_xid_right_after_a_passed_retest_is_a_new_fault(new_xids):
    faulty = reconcile(observe(xids=NewXids(faults=(XID,))), Checkpoint())
    passed = {uuid: RetestOutcome(each.fault, True) for uuid, each in faulty.retests.items()}
    desired = reconcile(observe(retests=passed, xids=NewXids(faults=new_xids)), faulty.checkpoint)
    assert bool(desired.status.gpus[0].fault) == bool(new_xids)


def test_the_driver_counts_as_released_only_once_a_scan_says_so():
    spec = GpuNodeSpec(release_driver=True)
    asked = reconcile(observe(spec=spec), Checkpoint())
    scanned = observe(spec=spec, hardware=HARDWARE.failed(asked.handover))
    reasons = [each.status.gpus[0].reason for each in (asked, reconcile(scanned, Checkpoint()))]
    assert reasons == ["DriverReleasing", "DriverReleased"]
