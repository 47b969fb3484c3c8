"""What is held against a GPU or slice, and when it may be tried again."""

from msgspec import Struct, field

from gpuyard.model.hardware import Problem
from gpuyard.model.health import RESET_NEEDED, Fault, HealthSample, Recovery

# This many faults within a day keep a GPU out until someone releases it.
MAX_FAULTS_PER_DAY = 3
_DAY = 86400
# A job or the room can cause these again and again, so they do not count towards that.
_NOT_COUNTED = ("Xid109", "PowerBrake", "ThermalSlowdown")


class ActiveFault(Struct, frozen=True, kw_only=True):
    """`epoch` names the boot and driver under which the fault came: a new one implies a reset."""

    reason: str
    message: str
    recovery: Recovery
    since: float
    epoch: str

    @property
    def problem(self) -> Problem:
        return Problem(self.reason, self.message)

    def may_be_retested(self, vitals: HealthSample, epoch: str) -> bool:
        """A vector add can pass on a card that still needs its reset, so that is asked first."""
        if vitals.reset_needed:
            return False
        if self.recovery == "reset":
            return epoch != self.epoch or vitals.reset_needed is not None or not self.from_xid
        return self.recovery == "retest"

    @property
    def from_xid(self) -> bool:
        """An Xid happens once. Any other fault shows in the vitals for as long as it lasts."""
        return self.reason.startswith("Xid")


class FaultHistory(Struct, kw_only=True):
    """One GPU's or slice's history, as stored on its node."""

    active_fault: ActiveFault | None = field(default=None, name="verdict")
    fault_times: list[float] = field(default_factory=list, name="strikes")
    # The best that its links have been.
    baseline: HealthSample | None = None
    # The time of the last release by hand, and the signals that it overruled, while they last.
    released: str = ""
    ignored_reasons: list[str] = field(default_factory=list, name="overruled")

    def record_fault(self, fault: Fault, name: str, now: float, epoch: str) -> None:
        """Further signals of a fault that is already held against it count only if graver."""
        order = ("retest", "reset", "service")
        held = self.active_fault
        vaguer = held and held.reason == RESET_NEEDED != fault.reason
        if held and not vaguer and order.index(fault.recovery) <= order.index(held.recovery):
            return
        self.fault_times = [each for each in self.fault_times if now - each < _DAY]
        if not held and fault.reason not in _NOT_COUNTED:
            self.fault_times.append(now)
        message, recovery = f"{name}: {fault.message}", fault.recovery
        if len(self.fault_times) >= MAX_FAULTS_PER_DAY and recovery != "service":
            recovery = "service"
            message += f" That is its fault number {len(self.fault_times)} in a day."
        if recovery == "service":
            message += " It stays out until `gpuyard gpu release`."
        self.active_fault = ActiveFault(
            reason=fault.reason, message=message, recovery=recovery, since=now, epoch=epoch
        )
