from msgspec.structs import replace

from gpuyard.model.faults import FaultHistory
from gpuyard.model.health import Fault, HealthSample

HOUR = 3600


def history_with(reason, recovery):
    history = FaultHistory()
    return history.with_fault(Fault(reason, "Broken.", recovery), "GPU 0", 0, "boot 1")


def test_an_xid_that_needs_a_reset_is_retested_only_after_one():
    fault = history_with("Xid119", "reset").active_fault
    assert not fault.may_be_retested(HealthSample(reset_needed=True), "boot 1")
    assert not fault.may_be_retested(HealthSample(), "boot 1")
    assert fault.may_be_retested(HealthSample(reset_needed=False), "boot 1")
    assert fault.may_be_retested(HealthSample(), "boot 2")


def test_a_card_that_needs_service_is_not_retested_even_after_a_reboot():
    fault = history_with("RowRemapFailed", "service").active_fault
    assert not fault.may_be_retested(HealthSample(reset_needed=False), "boot 2")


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
