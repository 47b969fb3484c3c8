"""How pods and nodes are read for the planner."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuyard.api.gpunode import GpuNodeStatus
from gpuyard.api.policy import PolicySpec
from gpuyard.kube.objects import Node, Pod
from gpuyard.model import catalog
from gpuyard.model.hardware import Card
from gpuyard.model.quantity import amount
from gpuyard.model.report import gpu_status
from gpuyard.planner.scheduling import Reason, check
from gpuyard.snapshot.partitions import with_partitions
from gpuyard.snapshot.pods import node_info, pod_info
from tests.unit.planner.scheduling import builders

SLICE = "nvidia.com/mig-1g.10gb"


def pod(name="pod", **spec):
    metadata = {"name": name, "namespace": "ns", "creationTimestamp": "1970-01-01T00:01:00Z"}
    return msgspec.convert({"metadata": metadata, "spec": spec}, Pod)


def container(sidecar=False, **asked):
    return {"resources": {"requests": asked}, "restartPolicy": "Always" if sidecar else ""}


def node(**spec):
    status = {"allocatable": {"cpu": "4", "pods": "110", SLICE: "2", "nvidia.com/gpu": "0"}}
    return msgspec.convert({"metadata": {"name": "n"}, "spec": spec, "status": status}, Node)


@pytest.mark.parametrize(
    ("resource", "text", "expected"),
    [
        ("cpu", "1.1", 1100),
        ("cpu", "100u", 1),
        ("memory", "1.5Gi", 3 * 2**29),
        ("memory", "12e6", 12_000_000),
        ("memory", "1E", 10**18),
        ("memory", "1500m", 2),
        ("memory", "1e999999999", 2**63 - 1),
    ],
)
def test_quantities_are_rounded_up_to_the_schedulers_units(resource, text, expected):
    assert amount(resource, text) == expected


@given(st.integers(0, 10**9))
def test_suffixes_agree_with_each_other(n):
    assert amount("cpu", f"{n}m") == n
    assert amount("memory", f"{n}k") == amount("memory", f"{n}e3") == 1000 * n


def test_an_init_container_counts_beside_the_sidecars_before_it():
    first, last = container(True, cpu="1", memory="1"), container(True, cpu="2", memory="2")
    asked = pod(
        initContainers=[first, container(cpu="10", memory="1"), last],
        containers=[container(cpu="3", memory="4"), {"resources": {"limits": {SLICE: "1"}}}],
        overhead={"cpu": "250m"},
    ).requests()
    assert asked == {"cpu": 11_250, "memory": 7, SLICE: 1}


def test_requests_of_the_pod_itself_replace_those_of_its_containers():
    whole = pod(resources={"requests": {"cpu": "8"}}, containers=[container(cpu="1", memory="5")])
    assert whole.requests() == {"cpu": 8000, "memory": 5}


def test_a_node_has_what_its_pods_leave():
    info = node_info(node(), [pod(containers=[container(cpu="1500m", **{SLICE: "2"})])])
    assert info.free == {"cpu": 2500, "pods": 109, SLICE: 0}


def required(**term):
    terms = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    return {"affinity": {"nodeAffinity": terms}}


@pytest.mark.parametrize(
    ("of_pod", "of_node", "reason"),
    [
        (
            required(matchFields=[{"key": "metadata.name", "operator": "In", "values": ["n"]}]),
            {},
            None,
        ),
        (required(matchExpressions=[{"key": "a", "operator": "Exists"}]), {}, Reason.AFFINITY),
        ({"nodeSelector": {"a": "b"}}, {}, Reason.SELECTOR),
        ({"schedulingGates": [{"name": "quota"}]}, {}, Reason.GATED),
        ({}, {"unschedulable": True}, Reason.CORDONED),
        ({"tolerations": [{"key": "a"}]}, {"taints": [{"key": "a", "effect": "NoExecute"}]}, None),
        ({}, {"taints": [{"key": "a", "effect": "NoExecute"}]}, Reason.TAINT),
    ],
)
def test_manifests_keep_their_rules(of_pod, of_node, reason):
    pending = pod_info(pod(containers=[container(**{SLICE: "1"})], **of_pod))
    error = check(pending, node_info(node(**of_node), []))
    assert (error and error.reason) == reason


@pytest.mark.parametrize(("now", "pinned"), [(120, False), (7200, True)])
def test_a_report_is_read_together_with_the_pods_that_are_bound(now, pinned):
    gpu, _ = builders.card("1g.10gb@0 1g.10gb@1 1g.10gb@2 1g.10gb@3 1g.10gb@4")
    held, left, _, faulty, checked = (each.slices[0].uuid for each in gpu.instances)
    reported = gpu_status(Card(catalog.card("h100-80gb").pci, gpu), "Ready", "Sliced", "")
    withheld = {faulty: "ValidationFailed", checked: "Validating"}
    status = GpuNodeStatus(
        gpus=(msgspec.structs.replace(reported, withheld=withheld),),
        profiles={gpu.name: gpu.profiles},
        holders={held: ("ns/old",), left: ("ns/ended",)},
    )
    spec = {"containers": [container(**{SLICE: "1"})], "restartPolicy": "Always"}
    pods = [pod("old", **spec), pod("new", **spec)]
    info = with_partitions(node_info(node(), pods), status, {}, PolicySpec(), pods, now)
    assert info.unallocated == {SLICE: 1}
    assert [partition.used for partition in info.on_demand_gpus[0].partitions] == [1, 0, 0, 1, 0]
    assert info.on_demand_gpus[0].partitions[0].pinned == pinned


def test_a_pod_with_several_replicas_of_one_slice_uses_them_all():
    gpu, _ = builders.card("1g.10gb@0 1g.10gb@1")
    status = GpuNodeStatus(
        gpus=(gpu_status(Card(catalog.card("h100-80gb").pci, gpu), "Ready", "Sliced", ""),),
        profiles={gpu.name: gpu.profiles},
        holders={gpu.instances[0].slices[0].uuid: ("ns/one", "ns/three")},
    )
    spec = msgspec.convert({"sharing": [{"resource": SLICE, "replicas": 5}]}, PolicySpec)
    asked = {"one": "1", "three": "3"}
    pods = [pod(name, containers=[container(**{SLICE: n})]) for name, n in asked.items()]
    info = with_partitions(node_info(node(), pods), status, {}, spec, pods, 120)
    assert [partition.used for partition in info.on_demand_gpus[0].partitions] == [4, 0]
