import pytest
from msgspec.structs import replace

from gpuyard.model.faults import FaultHistory, PastFault
from gpuyard.model.health import Fault, HealthSample, faults, xid_fault

HOUR = 3600
QUIET = HealthSample(recovery_action="none", uncorrectable_ecc=0)


def history_with(reason, recovery):
    history = FaultHistory()
    return history.with_fault(Fault(reason, "Broken.", recovery), "GPU 0", 0, "boot 1")


@pytest.mark.parametrize(
    ("samples", "epoch", "reset"),
    [
        ([QUIET], "boot 1", False),
        ([HealthSample()], "boot 1", False),
        ([HealthSample(recovery_action="drain-p2p"), QUIET], "boot 1", False),
        ([HealthSample(recovery_action="reset")], "boot 1", False),
        ([HealthSample(recovery_action="reset"), QUIET], "boot 1", True),
        ([HealthSample(uncorrectable_ecc=1), HealthSample(uncorrectable_ecc=0)], "boot 1", True),
        ([QUIET], "boot ", False),
        ([QUIET], "boot 2", True),
        ([QUIET], "next 1", True),
    ],
)
def test_an_xid_that_needs_a_reset_is_retested_only_on_evidence_of_one(samples, epoch, reset):
    fault = history_with("Xid74", "reset").active_fault
    for sample in samples:
        fault = fault.after_sample(sample, epoch)
    assert (fault.may_be_retested, fault.needs([])) == (reset, "retest" if reset else "reset")


def test_an_xid_after_a_reset_needs_another_and_keeps_the_faults_time():
    history = history_with("Xid74", "reset")
    history = replace(history, active_fault=history.active_fault.after_reset("boot 1"))
    fault = history.with_fault(xid_fault(74), "GPU 0", 50, "boot 1").active_fault
    assert (fault.needs([]), fault.since) == ("reset", 0)


def test_a_card_that_needs_service_is_not_retested_even_after_a_reboot():
    fault = history_with("RowRemapFailed", "service").active_fault.after_sample(QUIET, "next 1")
    assert (fault.may_be_retested, fault.needs([])) == (False, "service")


@pytest.mark.parametrize(("action", "recovery"), [("none", "retest"), ("reset", "service")])
def test_an_unknown_xid_counts_only_if_the_driver_asks_for_a_reset(action, recovery):
    history, sample = FaultHistory(), HealthSample(recovery_action=action)
    for time in range(3):
        history = replace(history, active_fault=None)
        for fault in (xid_fault(987), *faults(sample, sample)):
            history = history.with_fault(fault, "GPU 0", time, "boot 1")
    assert (history.active_fault.reason, history.active_fault.recovery) == ("Xid987", recovery)


def test_the_list_of_faults_is_bounded_and_has_each_cause_once():
    history, sample = FaultHistory(), HealthSample(recovery_action="reset")
    for day in range(12):
        history = replace(history, active_fault=None)
        for fault in (*faults(sample, sample), xid_fault(119), xid_fault(119)) * 2:
            history = history.with_fault(fault, "GPU 0", day * 24 * HOUR, "boot 1")
    assert history.recent == tuple(PastFault(day * 24 * HOUR, "Xid119") for day in range(2, 12))


def test_signals_of_one_fault_count_once_and_the_most_severe_stays():
    history = history_with("Xid69", "retest")
    for reason, recovery in [("Xid48", "reset"), ("UncorrectableEcc", "reset"), ("Xid1", "retest")]:
        history = history.with_fault(Fault(reason, "", recovery), "GPU 0", 1, "boot 1")
    assert (history.active_fault.reason, len(history.fault_times)) == ("Xid48", 1)


def test_the_third_fault_in_a_day_keeps_a_card_out_and_older_ones_are_forgotten():
    def after(*hours):
        history = FaultHistory()
        for hour in hours:
            history = replace(history, active_fault=None)
            history = history.with_fault(
                Fault("Xid69", "", "retest"), "GPU 0", hour * HOUR, "boot 1"
            )
        return history.active_fault.recovery

    assert after(0, 1, 2) == "service"
    assert after(0, 20, 30) == "retest"
