"""What status, why and doctor make of states that are brief or rare on a real cluster."""

import asyncio

import msgspec
import pytest
from msgspec.structs import replace

from gpuyard.api import gpunode, names
from gpuyard.api.gpunode import GpuNodeSpec, GpuNodeStatus, LayoutStatus
from gpuyard.api.meta import condition
from gpuyard.cli.commands import status
from gpuyard.diagnose import gpunodes
from gpuyard.diagnose.cluster_view import ClusterView
from gpuyard.diagnose.doctor.cluster import examine_view
from gpuyard.diagnose.why import bound, pending
from gpuyard.kube.objects import Node
from gpuyard.kube.pod_detail import PodDetail
from gpuyard.model.problems import RELEASED
from gpuyard.model.report import gpu_status
from tests.unit.model.machines import machine

SLICE = "nvidia.com/mig-3g.40gb"
READY = [{"type": "Ready", "status": "True"}]


def node(*, layout_label="", card="h100-80gb", gpu=("Ready", "Passed", ""), up=True, **reported):
    """With one card, and nothing on offer."""
    (card,) = machine(card).cards
    labels = {names.LAYOUT_LABEL: layout_label} if layout_label else {}
    state = {"allocatable": {"pods": "110"}, "conditions": READY if up else []}
    agent = {"conditions": READY, "containerStatuses": [{"state": {"running": {}}}]}
    return gpunodes.NodeReport(
        node=msgspec.convert({"metadata": {"name": "n", "labels": labels}, "status": state}, Node),
        agent=msgspec.convert({"status": agent}, PodDetail),
        status=GpuNodeStatus(
            gpus=(gpu_status(card, *gpu),), profiles={card.gpu.name: card.gpu.profiles}, **reported
        ),
    )


def pod(resource=names.GPU_RESOURCE, on="", state=None, **meta):
    spec = {"nodeName": on, "containers": [{"resources": {"limits": {resource: "1"}}}]}
    meta = {"namespace": "a", "name": "p", **meta}
    return msgspec.convert({"metadata": meta, "spec": spec, "status": state or {}}, PodDetail)


def view_of(report, *pods):
    return ClusterView(nodes=[report], policies={}, pods={"": pods}, controller_ready=True, now=0)


def drawn(report):
    return " ".join(" ".join(line.plain for line in status.draw([report])).split())


def test_a_gpu_that_is_not_offered_yet_is_a_wait():
    report = node(gpu=("Waiting", "FabricStarting", "The fabric is starting."))
    answer = pending.explain(pod(), view_of(report))
    assert answer.reason == "GpuWaiting"
    assert "The fabric is starting." in answer.cause


@pytest.mark.parametrize("layout", ["all-3g.40gb", "on-demand"])
def test_a_failed_layout_that_would_have_served_the_pod_is_quoted(layout):
    failed = LayoutStatus(name=layout, state="failed", message="NVML refused.")
    answer = pending.explain(pod(SLICE), view_of(node(layout_label=layout, layout=failed)))
    assert (answer.reason, answer.fix) == ("LayoutFailed", "NVML refused.")


def test_no_slice_is_promised_on_a_node_whose_policy_is_refused():
    refused = condition(gpunode.POLICY_APPLIED, False, "Refused", "Policy p is refused.")
    report = node(layout_label="on-demand", conditions=(refused,))
    assert pending.explain(pod(SLICE), view_of(report)).reason == "PolicyRefused"


def test_a_pod_that_is_being_deleted_is_no_rival():
    whole, report = "nvidia.com/mig-7g.80gb", node(layout_label="on-demand")
    rival = pod(whole, name="a")
    assert pending.explain(pod(whole), view_of(report, rival)).reason == "AllTaken"
    rival = pod(whole, name="a", deletionTimestamp="2026-01-01T00:00:00Z")
    assert pending.explain(pod(whole), view_of(report, rival)).reason == "Slicing"


def test_a_pod_that_failed_for_a_reason_of_its_own_is_quoted():
    killed = [{"name": "main", "state": {"terminated": {"exitCode": 137}}}]
    state = {"phase": "Failed", "reason": "Evicted", "message": "The disk was full"}
    failed = pod(on="n", state=state | {"containerStatuses": killed})
    answer = asyncio.run(bound.explain(None, failed))
    assert (answer.reason, answer.cause) == ("Failed", "The pod has failed. The disk was full.")


def test_a_pod_on_a_node_that_is_down_is_not_said_to_run(monkeypatch):
    async def read_all(_client, cached):
        return [node(up=False)]

    monkeypatch.setattr(gpunodes, "read_all", read_all)
    answer = asyncio.run(bound.explain(None, pod(on="n", state={"phase": "Running"})))
    assert answer.reason == "NodeDown"


@pytest.mark.parametrize(("layout", "resource"), [("", names.GPU_RESOURCE), ("on-demand", SLICE)])
def test_maintenance_is_not_taken_for_a_change_of_driver(layout, resource):
    said = RELEASED.reason, RELEASED.message
    released = condition(gpunode.DRIVER_READY, False, *said)
    report = node(layout_label=layout, gpu=("Waiting", *said), conditions=(released,))
    report = replace(report, spec=GpuNodeSpec(maintenance=True))

    assert pending.explain(pod(resource), view_of(report)).reason == "Maintenance"
    found = [each for check in examine_view(view_of(report)) for each in check.findings]
    assert [(each.reason, each.problem) for each in found] == [("Maintenance", False)]
    assert "spec.maintenance" in drawn(report)
    assert RELEASED.message not in drawn(report)


def test_status_names_a_slice_with_a_fault_and_not_one_that_is_being_checked():
    report = node(card=("h100-80gb", {"3g.40gb": 2}))
    (gpu,) = report.status.gpus
    _, checked, struck = (uuid for uuid, _ in gpunodes.devices(gpu))
    gpu = replace(gpu, withheld={checked: "Validating", struck: "Xid119"})
    text = drawn(replace(report, status=replace(report.status, gpus=(gpu,))))
    assert "withheld, Xid119" in text
    assert "Validating" not in text


def in_mode(mode, **reported):
    report = node(**reported)
    gpus = (replace(report.status.gpus[0], mig=mode),)
    return replace(report, status=replace(report.status, gpus=gpus))


@pytest.mark.parametrize(
    ("mode", "state", "problems"),
    [
        ("on", None, ["MigWithoutSlices"]),
        ("on", "success", []),
        ("on", "pending", []),
        ("pending-on", "pending", ["LayoutPending"]),
        ("pending-on", "rebooting", []),
    ],
)
def test_a_card_with_no_slices_is_a_problem_only_if_somebody_must_act(mode, state, problems):
    report = in_mode(mode, layout=state and LayoutStatus(name="all-enabled", state=state))
    found = [each for check in examine_view(view_of(report)) for each in check.findings]
    assert [each.reason for each in found if each.problem] == problems


def test_a_pod_that_wants_a_whole_gpu_is_told_that_mig_is_on():
    assert "MIG is on at n: " in pending.explain(pod(), view_of(in_mode("on"))).fix


@pytest.mark.parametrize(
    ("reported", "word"),
    [
        ({"resources": {SLICE: 1}, "card": ("a100-80gb", {"3g.40gb": 1})}, "ok"),
        ({"resources": {SLICE: 1}, "card": ("a100-80gb", {})}, "empty"),
        ({"resources": {names.GPU_RESOURCE: 0}}, "waiting"),
        (
            {
                "resources": {names.GPU_RESOURCE: 1},
                "conditions": (condition(gpunode.READY, False, "KubeletUnreachable", ""),),
            },
            "waiting",
        ),
    ],
)
def test_status_calls_only_a_card_that_offers_something_ok(reported, word):
    assert f"GPUs: 1, 1 {word};" in drawn(node(**reported))
