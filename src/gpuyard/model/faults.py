"""What is held against a GPU or slice, and when it may be tried again."""

from msgspec import Struct

from gpuyard.model.hardware import Problem
from gpuyard.model.health import RESET_NEEDED, Fault, HealthSample, Recovery

# This many faults within a day keep a GPU out until someone releases it.
MOST_STRIKES = 3
_DAY = 86400
# A job or the room can cause these again and again, so they do not count towards that.
_NO_STRIKE = ("Xid109", "PowerBrake", "ThermalSlowdown")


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

    verdict: ActiveFault | None = None
    strikes: list[float] = []
    # The best that its links have been.
    baseline: HealthSample | None = None
    # The time of the last release by hand, and the signals that it overruled, while they last.
    released: str = ""
    overruled: list[str] = []

    def convict(self, fault: Fault, name: str, now: float, epoch: str) -> None:
        """Further signals of a fault that is already held against it count only if graver."""
        order = ("retest", "reset", "service")
        held = self.verdict
        vaguer = held and held.reason == RESET_NEEDED != fault.reason
        if held and not vaguer and order.index(fault.recovery) <= order.index(held.recovery):
            return
        self.strikes = [each for each in self.strikes if now - each < _DAY]
        if not held and fault.reason not in _NO_STRIKE:
            self.strikes.append(now)
        message, recovery = f"{name}: {fault.message}", fault.recovery
        if len(self.strikes) >= MOST_STRIKES and recovery != "service":
            recovery = "service"
            message += f" That is its fault number {len(self.strikes)} in a day."
        if recovery == "service":
            message += " It stays out until `gpuyard gpu release`."
        self.verdict = ActiveFault(
            reason=fault.reason, message=message, recovery=recovery, since=now, epoch=epoch
        )
