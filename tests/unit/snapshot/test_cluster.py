"""How `snapshot_node` tells GPUs from other resources, and what the autoscaler sees of a node."""

import msgspec
import pytest

from gpuyard.api import names
from gpuyard.api.policy import PolicySpec, Sharing
from gpuyard.api.pool import Shape
from gpuyard.kube.objects import GpuNode, Node, Pod
from gpuyard.model.pods import PodInfo
from gpuyard.model.policy import Policy
from gpuyard.planner.losses import Comparison
from gpuyard.planner.scaleup import template_node
from gpuyard.planner.scheduling import NodeInfo, Reason, check, plan
from gpuyard.snapshot.cluster import snapshot_node
from tests.memory import builders

GPU, SLICE, NIC = names.GPU_RESOURCE, "nvidia.com/mig-1g.10gb", "nvidia.com/hostdev"
ON_DEMAND = {names.LAYOUT_LABEL: "on-demand"}


def snapshot(allocatable, *pods, reported=None, policy=None, **node_options):
    """A node with one H100. Each of `pods` is the limits of a pod on the node."""
    node = builders.node("n", allocatable=allocatable, **node_options)
    gpu_node = builders.gpu_node("n", patch={"status": {"resources": reported or {}}})
    bound = [builders.pod(f"p{at}", limits, node="n") for at, limits in enumerate(pods)]
    typed = msgspec.convert([node, gpu_node, bound], tuple[Node, GpuNode, list[Pod]])
    return snapshot_node(*typed, policy or Policy(), 0)


def asking(**requests):
    return PodInfo(key="pod", requests={RESOURCES[word]: n for word, n in requests.items()})


RESOURCES = {"gpu": GPU, "slice": SLICE, "nic": NIC}
RENAMING = Policy("p", 1, PolicySpec(sharing=(Sharing(resource=GPU, replicas=2, rename=NIC),)))


@pytest.mark.parametrize(
    ("allocatable", "known", "foreign"),
    [
        ({NIC: "4", "rdma/hca": "4"}, {}, {NIC}),
        ({GPU: "1", f"{GPU}.shared": "4", SLICE: "1"}, {}, set()),
        ({NIC: "4"}, {"reported": {NIC: 4}}, set()),
        ({NIC: "4"}, {"policy": RENAMING}, set()),
        ({NIC: "0"}, {}, set()),
    ],
    ids=["network card", "standard names", "reported", "renamed by the policy", "former name"],
)
def test_only_what_another_plugin_advertises_is_foreign(allocatable, known, foreign):
    assert snapshot(allocatable, **known).info.foreign_resources == foreign


@pytest.mark.parametrize(("taken", "reason"), [(1, None), (2, Reason.INSUFFICIENT)])
def test_network_cards_are_counted_like_cpu_on_an_on_demand_node(taken, reason):
    node = snapshot({NIC: "2"}, {NIC: str(taken)}, labels=ON_DEMAND).info
    error = check(asking(slice=1, nic=1), node)
    assert (error and error.reason) == reason


def test_a_pod_that_wants_only_a_network_card_is_no_gpu_pod():
    result = plan([asking(nic=1)], [snapshot({NIC: "2"}).info], 0)
    assert (result.expected, result.unschedulable) == ({}, {})


def test_a_name_that_is_a_gpu_on_any_node_is_planned_as_one():
    nodes = [snapshot({NIC: "2"}).info, snapshot({NIC: "2"}, reported={NIC: 2}).info]
    assert plan([asking(nic=1)], nodes, 0).expected


def test_a_pools_new_node_has_the_network_cards_of_its_shape():
    shape = Shape(gpus=1, product="H100", allocatable={"pods": 9, NIC: 1})
    node = template_node("new", shape, ON_DEMAND, (), ()).node
    assert check(asking(slice=1, nic=1), node) is None


def test_a_network_card_does_not_hide_that_a_workload_loses_its_gpus():
    comparison = Comparison([(NodeInfo(name="n", free={GPU: 1}), NodeInfo(name="n", free={}))])
    assert comparison.loss(asking(gpu=1, nic=1)).nodes == ("n",)


@pytest.mark.parametrize(("ready", "free"), [(True, 1), (False, 0)])
def test_gpus_that_a_restarting_agent_hides_count_against_scale_up(ready, free):
    node = snapshot({GPU: "0"}, {GPU: "1"}, reported={GPU: 2}, ready=ready)
    assert node.for_scale_up().free.get(GPU, 0) == free


@pytest.mark.parametrize(
    ("key", "value", "kept"),
    [
        (names.STOPPING_TAINT, "", False),
        (names.LEAVING_TAINT, "idle", False),
        (names.LEAVING_TAINT, names.LEAVING_TAINT_DELETING, True),
        ("spot", "", True),
    ],
)
def test_a_transient_taint_causes_no_scale_up(key, value, kept):
    node = snapshot({}, taints=[{"key": key, "value": value, "effect": "NoSchedule"}])
    assert node.info.taints
    assert bool(node.for_scale_up().taints) == kept
