"""What `doctor` says of pods that kubelet refused, and `why` of pods that it would refuse."""

import pytest
from msgspec import convert
from msgspec.structs import replace

from gpuyard.api.gpunode import AppliedPolicy
from gpuyard.api.names import GPU_RESOURCE as GPU
from gpuyard.diagnose.doctor import admission
from gpuyard.diagnose.why import pending
from gpuyard.kube.objects import GpuPolicy, Meta
from gpuyard.kube.pod_detail import PodDetail
from tests.unit.diagnose.test_causes import node, pod, view_of

UNEXPECTED = "UnexpectedAdmissionError"


def examined(*failed, now=0):
    return list(admission.examine(replace(view_of(node()), failed=failed, now=now)))


def refused(reason, message="", resource=GPU, **meta):
    return pod(resource, "n", {"phase": "Failed", "reason": reason, "message": message}, **meta)


@pytest.mark.parametrize(
    ("reason", "message", "cause"),
    [
        (UNEXPECTED, "Allocate failed due to no healthy devices present;", "NoHealthyDevices"),
        (UNEXPECTED, "previously allocated devices are no longer healthy;", "DeviceWithdrawn"),
        (UNEXPECTED, "requested number of devices unavailable for", "NoFreeDevices"),
        (UNEXPECTED, f"desc = {GPU} is time-sliced with a limit", "TimeSlicingRefused"),
        (UNEXPECTED, "something new", "AdmissionFailed"),
        (f"OutOf{GPU}", "", "NoFreeDevices"),
        ("TopologyAffinityError", "", "TopologyAffinityError"),
    ],
)
def test_refused_pods_are_grouped_by_cause(reason, message, cause):
    others = refused("Evicted"), refused(reason, message, "example.com/fpga")
    (found,) = examined(*(refused(reason, message, name=name) for name in "pq"), *others)
    assert (found.reason, found.where, found.problem) == (cause, ("a/p", "a/q"), True)


def test_an_old_refusal_is_only_a_note():
    (found,) = examined(refused(UNEXPECTED), now=86400)
    assert not found.problem


@pytest.mark.parametrize(("restart", "named"), [("", 1), ("Always", 0)])
def test_an_init_container_with_a_gpu_is_named_and_a_sidecar_is_not(restart, named):
    init = {"resources": {"limits": {GPU: "1"}}, "restartPolicy": restart}
    bound = convert({"spec": {"initContainers": [init]}}, PodDetail)
    assert len(list(admission.examine(replace(view_of(node()), pods={"n": [bound]})))) == named


def test_a_waiting_pod_is_told_that_limit_one_rules_it_out():
    report = node(policy=AppliedPolicy(name="p", generation=1))
    offered = replace(report.node.status, allocatable={"pods": "110", GPU: "4"})
    report = replace(report, node=replace(report.node, status=offered))
    policy = GpuPolicy(
        Meta("p", generation=1),
        spec={"sharing": [{"resource": GPU, "replicas": 4, "limitOne": True}]},
    )
    two = convert({"spec": {"containers": [{"resources": {"limits": {GPU: "2"}}}]}}, PodDetail)
    assert (
        pending.explain(two, replace(view_of(report), policies={"p": policy})).reason == "LimitOne"
    )
