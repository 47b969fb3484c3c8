import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from gpuyard.model.health import HealthSample, classify, faults, next_baseline, xid_fault

WELL = HealthSample(
    uncorrectable_ecc=0,
    remap_pending=False,
    remap_failed=False,
    pcie_width=16,
    nvlinks_down=(),
    has_nvswitch=True,
    fabric="ready",
    slowdown="none",
)


def reasons(now, first=WELL):
    return [fault.reason for fault in faults(now, first)]


@pytest.mark.parametrize("code", [13, 31, 43, 45, 47, 65, 68, 69, 73, 94, 142])
def test_an_applications_own_xid_is_no_fault(code):
    assert classify(code).kind == "application"
    assert xid_fault(code) is None


@pytest.mark.parametrize(
    ("code", "recovery"),
    [(48, "reset"), (74, "reset"), (95, "reset"), (79, "retest"), (119, "retest"), (64, "service")],
)
def test_a_cards_xid_says_what_recovery_takes(code, recovery):
    fault = xid_fault(code)
    assert fault.recovery == recovery
    assert f"Xid {code}: {classify(code).name}." in fault.message


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        ("none", []),
        ("recover-imex-domain", []),
        ("reset", [("ResetNeeded", "reset", True)]),
        ("drain-and-reset", [("ResetNeeded", "reset", False)]),
        ("reboot", [("RebootNeeded", "reboot", False)]),
        ("bus-reset", [("RebootNeeded", "reboot", False)]),
        ("drain-p2p", [("DrainingPeerTraffic", "retest", False)]),
    ],
)
def test_the_drivers_recovery_action_is_obeyed(action, expected):
    found = faults(replace(WELL, recovery_action=action), WELL)
    assert [(each.reason, each.recovery, each.ended_work) for each in found] == expected


def test_nvlinks_that_were_off_are_not_expected_at_once():
    baseline = next_baseline(WELL, replace(WELL, nvlinks_down=None))
    training = replace(WELL, fabric=None, nvlinks_down=(0, 1))
    assert reasons(training, next_baseline(baseline, training)) == []


def test_an_unknown_xid_withdraws_the_card_until_it_is_tested():
    assert xid_fault(987).recovery == "retest"


def test_a_card_that_reports_no_signals_has_no_faults():
    assert (
        reasons(HealthSample(), HealthSample())
        == reasons(HealthSample())
        == reasons(WELL, HealthSample())
        == []
    )


def test_a_narrow_slot_and_unused_nvlinks_are_no_fault():
    always = replace(WELL, pcie_width=8, nvlinks_down=(4, 5))
    assert reasons(always, always) == []
    assert reasons(replace(always, pcie_width=4, nvlinks_down=(3, 4, 5)), always) == [
        "NvLinkDown",
        "PcieLinkNarrowed",
    ]


def test_a_resting_card_may_narrow_its_link():
    assert reasons(replace(WELL, pcie_width=1, low_power=True)) == []


def test_a_starting_fabric_is_a_wait_that_hides_no_fault():
    starting = replace(WELL, fabric="starting", nvlinks_down=(0, 1))
    assert [fault.transient for fault in faults(starting, WELL)] == [True]
    assert reasons(replace(starting, slowdown="thermal")) == ["ThermalSlowdown", "FabricStarting"]


def test_links_that_come_up_late_are_watched_from_then_on():
    first = replace(WELL, pcie_width=1, nvlinks_down=(0, 1, 2), has_nvswitch=False)
    first = next_baseline(first, replace(WELL, nvlinks_down=(2,)))
    worse = replace(WELL, pcie_width=8, nvlinks_down=(1, 2))
    assert reasons(worse, next_baseline(first, worse)) == ["NvLinkDown", "PcieLinkNarrowed"]


links = st.builds(
    HealthSample,
    pcie_width=st.none() | st.sampled_from([1, 4, 8, 16]),
    nvlinks_down=st.none() | st.sets(st.integers(0, 3)).map(tuple),
    has_nvswitch=st.booleans(),
)


@given(links, links)
def test_learning_from_a_reading_never_excuses_it(first, now):
    assert set(reasons(now, first)) <= set(reasons(now, next_baseline(first, now)))
