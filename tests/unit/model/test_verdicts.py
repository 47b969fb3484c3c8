from gpuyard.model.faults import FaultHistory
from gpuyard.model.health import Fault, HealthSample

HOUR = 3600


def convicted(reason, recovery):
    record = FaultHistory()
    record.record_fault(Fault(reason, "Broken.", recovery), "GPU 0", 0, "boot 1")
    return record


def test_an_xid_that_needs_a_reset_is_retested_only_after_one():
    verdict = convicted("Xid119", "reset").active_fault
    assert not verdict.may_be_retested(HealthSample(reset_needed=True), "boot 1")
    assert not verdict.may_be_retested(HealthSample(), "boot 1")
    assert verdict.may_be_retested(HealthSample(reset_needed=False), "boot 1")
    assert verdict.may_be_retested(HealthSample(), "boot 2")


def test_a_card_that_needs_service_is_not_retested_even_after_a_reboot():
    verdict = convicted("RowRemapFailed", "service").active_fault
    assert not verdict.may_be_retested(HealthSample(reset_needed=False), "boot 2")


def test_signals_of_one_fault_are_one_strike_and_the_gravest_stands():
    record = convicted("Xid69", "retest")
    for reason, recovery in [("Xid48", "reset"), ("UncorrectableEcc", "reset"), ("Xid1", "retest")]:
        record.record_fault(Fault(reason, "", recovery), "GPU 0", 1, "boot 1")
    assert (record.active_fault.reason, len(record.fault_times)) == ("Xid48", 1)


def test_the_third_fault_in_a_day_keeps_a_card_out_and_older_ones_are_forgotten():
    def after(*hours):
        record = FaultHistory()
        for hour in hours:
            record.active_fault = None
            record.record_fault(Fault("Xid69", "", "retest"), "GPU 0", hour * HOUR, "boot 1")
        return record.active_fault.recovery

    assert after(0, 1, 2) == "service"
    assert after(0, 20, 30) == "retest"
