from gpuyard.model.policy import Policy
from gpuyard.planner.node.desired import desired_config
from tests.unit.model.machines import machine, policy

LABEL = "nvidia.com/mig.config"
SPLIT = machine(("a30", {"1g.6gb": 2, "2g.12gb": 1}))


def test_single_on_a_mixed_layout_is_refused_and_the_last_good_policy_stays():
    good, bad = policy(mig={"strategy": "mixed"}), policy("p", 2, mig={"strategy": "single"})
    config = desired_config(SPLIT, [bad], {}, {}, good)
    assert (config.policy, config.condition.status) == (good, "False")
    assert "2 x 1g.6gb, 1 x 2g.12gb" in config.condition.message


def test_single_is_accepted_with_a_layout_that_makes_the_card_uniform():
    wanted = policy(mig={"strategy": "single", "layout": "all-1g.6gb"})
    config = desired_config(SPLIT, [wanted], {}, {}, Policy())
    assert config.policy == wanted
    assert [each.slices for each in config.mig_configs.values()] == [{"1g.6gb": 4}]


def test_a_mistyped_label_fails_the_layout_and_not_the_policy():
    wanted = policy(exclude=[5])
    config = desired_config(SPLIT, [wanted], {LABEL: "all-1g.6g"}, {}, Policy())
    assert (config.policy, config.mig_configs) == (wanted, {})
    assert "all-1g.6gb" in config.layout_error


def test_a_label_that_overrides_the_policys_layout_is_reported():
    wanted = policy(mig={"layout": "all-balanced"})
    config = desired_config(SPLIT, [wanted], {LABEL: "all-disabled"}, {}, Policy())
    assert config.layout == "all-disabled"
    assert "overrides its layout, all-balanced" in config.condition.message


def test_with_no_layout_asked_for_existing_slices_are_left_alone():
    assert desired_config(SPLIT, [], {}, {}, Policy()).mig_configs == {}


def test_an_excluded_card_is_not_cut():
    hardware = machine("a30", "a30")
    config = desired_config(hardware, [policy(exclude=[0])], {LABEL: "all-balanced"}, {}, Policy())
    assert list(config.mig_configs) == [hardware.cards[1].pci.address]


def test_on_demand_is_refused_under_a_strategy_that_names_no_slices():
    wanted = policy(mig={"strategy": "single", "layout": "on-demand"})
    config = desired_config(machine("a30"), [wanted], {}, {}, Policy())
    assert config.condition.status == "False"
    assert "needs the strategy mixed" in config.condition.message

    wanted = policy(mig={"strategy": "none"})
    config = desired_config(machine("a30"), [wanted], {LABEL: "on-demand"}, {}, Policy())
    assert config.policy == wanted
    assert "needs the strategy mixed" in config.layout_error
