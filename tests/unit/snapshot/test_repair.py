import msgspec
import pytest

from gpuyard.kube.objects import GpuNode, Node
from gpuyard.model.policy import Policy
from gpuyard.snapshot.cluster import snapshot_node
from tests.memory import builders

NOW = 1_000_000
SLICE = "nvidia.com/mig-1g.6gb"


@pytest.mark.parametrize(
    ("layout", "slices", "expected"),
    [("all-1g.6gb", {}, 4), ("no-such-layout", {"1g.6gb": 2}, 2), (None, {"1g.6gb": 2}, 2)],
)
def test_a_reset_gpu_counts_with_the_slices_that_its_layout_will_restore(layout, slices, expected):
    node, gpu_node, _ = builders.gpu_machine("a", ("a30", slices), layout=layout)
    node["status"] |= {"capacity": {}, "allocatable": {"pods": "10"}}
    gpu_node["status"]["resources"] = {}
    uuid = gpu_node["status"]["gpus"][0]["uuid"]
    gpu_node["spec"] = {"repairs": {uuid: {"step": "Recovered", "since": NOW}}}

    objects = msgspec.convert(node, Node), msgspec.convert(gpu_node, GpuNode)
    snapshot = snapshot_node(*objects, [], Policy(), NOW + 1)

    assert snapshot.for_scale_up().free.get(SLICE) == expected
