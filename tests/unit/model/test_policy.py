import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuyard.api import names
from gpuyard.api.policy import Mig, PolicySpec, Sharing
from gpuyard.model.policy import Policy, layout_name, policy_errors, read_policy, select_policy

PRODUCT = "nvidia.com/gpu.product"
LABELS = st.dictionaries(st.sampled_from("abc"), st.sampled_from("xy"))
SPECS = st.builds(PolicySpec, node_selector=LABELS, priority=st.integers(-1, 1))
POLICIES = st.dictionaries(st.sampled_from("pqrstu"), SPECS).map(
    lambda specs: [Policy(name, 1, spec) for name, spec in specs.items()]
)


@given(POLICIES, LABELS, st.randoms())
def test_the_choice_does_not_depend_on_the_order(policies, labels, random):
    assert select_policy(random.sample(policies, len(policies)), labels) == select_policy(
        policies, labels
    )


@given(POLICIES, LABELS)
def test_the_winner_and_its_ties_are_the_matching_policies_of_the_top_priority(policies, labels):
    matching = {
        each.name: each.spec.priority
        for each in policies
        if all(labels.get(key) == value for key, value in each.spec.node_selector.items())
    }
    top = sorted(name for name, each in matching.items() if each == max(matching.values()))
    choice = select_policy(policies, labels)
    assert [choice.policy.name, *choice.tied] == (top or [""])


@pytest.mark.parametrize("suffix", ["", "-SHARED", "-MIG-1g.10gb", "-MIG-1g.10gb-SHARED"])
def test_a_policy_keeps_a_node_whose_product_label_it_changed(suffix):
    policy = Policy("p", 1, PolicySpec(node_selector={PRODUCT: "NVIDIA-H100"}))
    assert select_policy([policy], {PRODUCT: f"NVIDIA-H100{suffix}"}).policy == policy


@pytest.mark.parametrize(("label", "layout"), [("theirs", "theirs"), ("", "ours")])
def test_the_node_label_wins_over_the_policys_layout(label, layout):
    assert layout_name(PolicySpec(mig=Mig(layout="ours")), {names.LAYOUT_LABEL: label}) == layout


@given(SPECS, st.sampled_from([{"sharing": 1}, {"mig": {"strategy": "x"}}, {"exclude": ["0"]}]))
def test_a_bad_policy_still_aims_at_its_nodes_and_says_where_it_is_wrong(aim, bad):
    policy = read_policy("p", 2, msgspec.to_builtins(aim) | bad)
    assert (policy.spec.node_selector, policy.spec.priority) == (aim.node_selector, aim.priority)
    assert f"spec.{next(iter(bad))}" in policy.error


@given(st.lists(st.frozensets(st.integers(0, 3)), max_size=3))
def test_rules_are_refused_exactly_when_two_share_one_gpu(groups):
    rules = tuple(Sharing(resource="nvidia.com/gpu", replicas=2, gpus=tuple(g)) for g in groups)
    twice = any(sum(gpu in each or not each for each in groups) > 1 for gpu in range(5))
    assert bool(list(policy_errors(PolicySpec(sharing=rules)))) == twice
