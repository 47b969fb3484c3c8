from hypothesis import given
from hypothesis import strategies as st

from gpuyard.api.providers.sandbox import Fault, Instance, InstanceGroup
from gpuyard.sandbox.cluster import NodeSpec
from gpuyard.sandbox.cluster.cloud_controller import fill


@given(
    states=st.lists(st.sampled_from(["up", "failed", "deleting"]), max_size=5),
    size=st.integers(0, 6),
    fault=st.sampled_from([None, Fault("quota"), Fault("no-driver")]),
)
def test_a_group_is_filled_to_its_size_or_says_why_not(states, size, fault):
    old = tuple(Instance(name=f"old-{n}", created=0, state=it) for n, it in enumerate(states))
    group = InstanceGroup(gpus="l4:1", zone="a", max=6, size=size, instances=old)
    filled = fill("long-" * 20 + "name", group, fault, now=1)
    counted = [each for each in filled.instances if each.state != "deleting"]
    assert len(counted) < size if filled.shortage else len(counted) == size
    assert [each.name for each in filled.instances[: len(old)]] == [each.name for each in old]
    for new in filled.instances[len(old) :]:
        assert new.fault == fault != Fault("quota")
        assert NodeSpec(new.name, "none").name == new.name
    assert fill("name", filled, fault, now=2) == filled
