"""The pure decisions about pools on EKS, which need no server."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuyard.api.pool import PoolSpec
from gpuyard.clouds.eks import nodegroups, sizing
from gpuyard.clouds.eks.autoscaler import Autoscaler


@pytest.mark.parametrize(
    ("line", "claims"),
    [
        ("--nodes=0:2:asg", True),
        ("--nodes=0:2:asg-2", False),
        ("sh -c ./ca '--nodes=0:2:asg'", True),
        ("--node-group-auto-discovery=asg:tag=a/$(CLUSTER)", True),
        ("--node-group-auto-discovery=asg:tag=a/lab=owned", True),
        ("--node-group-auto-discovery=asg:tag=a/lab=shared", False),
        ("--node-group-auto-discovery=asg:tag=a/lab,other", False),
    ],
)
def test_an_autoscalers_flags_are_read_as_it_reads_them(line, claims):
    assert bool(Autoscaler("ca", line).describe_claim("asg", {"a/lab": "owned"})) == claims


@given(st.integers(0, 50), st.integers(1, 50), st.integers(1, 6))
def test_the_groups_shares_add_up_to_the_pools_limits(low, more, groups):
    spec = PoolSpec(
        provider="eks", instance_type="t", min=low, max=low + more, scaler="cluster-autoscaler"
    )
    shares = [sizing.limits_of_group(spec, index, groups) for index in range(groups)]
    assert [sum(each) for each in zip(*shares, strict=True)] == [spec.min, spec.max]
    assert all(least <= most for least, most in shares)


@given(st.text("ab.-", min_size=1, max_size=63))
def test_any_pool_gives_a_name_that_eks_takes(pool):
    name = nodegroups.name_prefix(pool) + "ap-southeast-2-akl-1a"
    assert len(name) <= 63
    assert "." not in name
    assert nodegroups.name_prefix(pool) != nodegroups.name_prefix(pool + "a")
