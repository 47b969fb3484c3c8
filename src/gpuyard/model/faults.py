"""The fault history of a GPU or slice, and the rules for when the device may be tested again."""

from msgspec import Struct, field
from msgspec.structs import replace

from gpuyard.model.hardware import Problem
from gpuyard.model.health import RESET_NEEDED, Fault, HealthSample, Recovery

# This many faults within a day keep a GPU out of service until someone releases it.
MAX_FAULTS_PER_DAY = 3
UNTIL_RELEASED = "It stays out of service until `gpuyard gpu release`."

_DAY = 86400
# A job or the room can cause these again and again, so they do not count towards the limit.
_NOT_COUNTED = ("Xid109", "PowerBrake", "ThermalSlowdown")
_BY_SEVERITY = ("retest", "reset", "service")


def fault_epoch(boot_id: str, driver_version: str) -> str:
    """Returns a name for one boot under one driver. A new epoch implies a reset of the GPUs."""
    return f"{boot_id} {driver_version}"


class ActiveFault(Struct, frozen=True, kw_only=True):
    """The fault that keeps a GPU or slice out of service."""

    reason: str
    message: str
    recovery: Recovery
    # When the fault was recorded: in Unix seconds, and as a `fault_epoch`.
    since: float
    epoch: str

    @property
    def problem(self) -> Problem:
        return Problem(self.reason, self.message)

    def may_be_retested(self, sample: HealthSample, epoch: str) -> bool:
        """Returns whether a passed CUDA check would now show that the device has recovered.

        The check can pass on a card that still needs its reset, so the reset must come first.
        """
        if sample.reset_needed:
            return False
        if self.recovery == "reset":
            return epoch != self.epoch or sample.reset_needed is not None or not self.from_xid
        return self.recovery == "retest"

    @property
    def from_xid(self) -> bool:
        """Whether the fault was a single event. Others show in health samples while they last."""
        return self.reason.startswith("Xid")


class FaultHistory(Struct, frozen=True, kw_only=True):
    """The faults of one GPU or slice, as stored in the agent's checkpoint."""

    active_fault: ActiveFault | None = field(default=None, name="verdict")
    # The times of the recent faults that count towards MAX_FAULTS_PER_DAY.
    fault_times: tuple[float, ...] = field(default=(), name="strikes")
    # The best state that the card's PCIe link and NVLinks have had.
    baseline: HealthSample | None = None
    # The time of the last `gpuyard gpu release`.
    released: str = ""
    # The signals that the card showed at that release. Each is ignored until it ends.
    ignored_reasons: tuple[str, ...] = field(default=(), name="overruled")

    def with_fault(self, fault: Fault, name: str, now: float, epoch: str) -> "FaultHistory":
        """Returns the history after `fault` on the device that messages call `name`.

        An active fault is replaced only by a more severe or a more specific one.
        """
        active = self.active_fault
        if active:
            more_specific = active.reason == RESET_NEEDED != fault.reason
            more_severe = _BY_SEVERITY.index(fault.recovery) > _BY_SEVERITY.index(active.recovery)
            if not (more_specific or more_severe):
                return self
        times = tuple(each for each in self.fault_times if now - each < _DAY)
        if not active and fault.reason not in _NOT_COUNTED:
            times += (now,)
        message, recovery = f"{name}: {fault.message}", fault.recovery
        if len(times) >= MAX_FAULTS_PER_DAY and recovery != "service":
            recovery = "service"
            message += f" It has had {len(times)} faults within a day."
        if recovery == "service":
            message += f" {UNTIL_RELEASED}"
        active = ActiveFault(
            reason=fault.reason, message=message, recovery=recovery, since=now, epoch=epoch
        )
        return replace(self, active_fault=active, fault_times=times)
