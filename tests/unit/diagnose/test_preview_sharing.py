"""What the preview says of a change to time-slicing."""

import msgspec
import pytest

from gpuyard.diagnose.preview import effects
from gpuyard.kube.objects import GpuNode
from gpuyard.model.policy import read_policy
from tests.memory import builders


def policies(limit_one):
    rule = {"resource": "nvidia.com/gpu", "replicas": 4, "limitOne": limit_one}
    return {"all": read_policy("all", 1, {"sharing": [rule]})}


@pytest.mark.parametrize(
    ("old", "new", "noted"), [(False, True, True), (True, True, False), (True, False, False)]
)
def test_turning_limit_one_on_is_noted_though_no_count_changes(old, new, noted):
    node = msgspec.convert(builders.gpu_node("a"), GpuNode)
    (effect,) = effects(policies(old), policies(new), [(node, {})])
    assert any("limitOne" in note and "nvidia.com/gpu" in note for note in effect.notes) == noted
