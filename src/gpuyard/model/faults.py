"""The fault history of a GPU or slice, and the rules for what a faulty device needs."""

from collections.abc import Iterable
from typing import get_args

from msgspec import Struct, field
from msgspec.structs import replace

from gpuyard.api.repair import MAX_RECENT_FAULTS
from gpuyard.model.hardware import Problem
from gpuyard.model.health import RESET_NEEDED, Fault, HealthSample, Recovery

# This many faults within a day keep a GPU out of service until someone releases it.
MAX_FAULTS_PER_DAY = 3
UNTIL_RELEASED = "It stays out of service until `gpuyard gpu release`."

_DAY = 86400
_BY_SEVERITY = get_args(Recovery)


def fault_epoch(boot_id: str, driver_version: str) -> str:
    """Returns a name for one boot under one driver. The version is empty while it is unknown."""
    return f"{boot_id} {driver_version}"


def was_reset_between(earlier: str, later: str) -> bool:
    """Returns whether two epochs differ in their boot or their driver, which implies a reset."""
    boot, _, version = earlier.partition(" ")
    later_boot, _, later_version = later.partition(" ")
    return boot != later_boot or (bool(version and later_version) and version != later_version)


def most_severe(recoveries: Iterable[Recovery]) -> Recovery:
    """Returns the recovery that covers all of `recoveries`."""
    return max(recoveries, key=_BY_SEVERITY.index, default="retest")


class ActiveFault(Struct, frozen=True, kw_only=True):
    """The fault that keeps a GPU or slice out of service."""

    reason: str
    message: str
    recovery: Recovery
    # When the device first failed, in Unix seconds.
    since: float
    # The `fault_epoch` in which the fault was last reported.
    epoch: str
    ended_work: bool = False
    # Whether the fault has been added to the history's `fault_times`.
    counted: bool = True
    # Whether the driver has shown a state that only a reset ends.
    reset_pending: bool = False
    # Whether there is evidence of a reset since the fault's last Xid.
    was_reset: bool = False
    # Whether the CUDA check has failed since the fault, or since the last reset.
    retest_failed: bool = False

    @property
    def problem(self) -> Problem:
        return Problem(self.reason, self.message)

    @property
    def from_xid(self) -> bool:
        """Whether the fault came from an Xid. Other faults show in samples while they last."""
        return self.reason.startswith("Xid")

    @property
    def awaits_reset(self) -> bool:
        """Whether a reset must come before the CUDA check, which can pass on a broken GPU."""
        return self.from_xid and self.recovery == "reset" and not self.was_reset

    @property
    def may_be_retested(self) -> bool:
        """Whether a passed CUDA check shows a recovery, once the GPU's signals have ended."""
        return self.recovery != "service" and not self.awaits_reset

    def needs(self, signals: Iterable[Fault]) -> Recovery:
        """Returns what the device needs now, given the signals that its GPU still shows."""
        if self.recovery == "service":
            return "service"
        own: Recovery = "reset" if self.awaits_reset or self.retest_failed else "retest"
        return most_severe([own, *(signal.recovery for signal in signals)])

    def after_reset(self, epoch: str) -> "ActiveFault":
        return replace(self, epoch=epoch, reset_pending=False, was_reset=True, retest_failed=False)

    def after_sample(self, sample: HealthSample, epoch: str) -> "ActiveFault":
        """Returns the fault with any evidence of a reset that gpuyard did not make itself."""
        if was_reset_between(self.epoch, epoch) or (self.reset_pending and not sample.awaits_reset):
            return self.after_reset(epoch)
        return replace(self, epoch=epoch, reset_pending=sample.awaits_reset)


class PastFault(Struct, frozen=True, order=True):
    """One entry in the list of a device's last faults. `time` is in Unix seconds."""

    time: int
    reason: str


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
    # The last faults, the oldest first. A card's list includes its slices' faults.
    recent: tuple[PastFault, ...] = ()
    # The ID of the last completed reset that this history takes into account.
    last_reset: str = ""
    # When the card was found lost or not responding, in Unix seconds, until it answers again.
    unreachable_since: float | None = None
    # The `fault_epoch` of an Xid 63 that no reset has followed. NVML does not report a pending row
    # remapping for a card that has MIG instances.
    remap_epoch: str = ""

    def with_fault(self, fault: Fault, name: str, now: float, epoch: str) -> "FaultHistory":
        """Returns the history after `fault` on the device that messages call `name`.

        The signals of one failure merge into one active fault, which is named after the most
        telling of them, and counts once towards MAX_FAULTS_PER_DAY.
        """
        message = f"{name}: {fault.message}"
        new = ActiveFault(
            reason=fault.reason,
            message=f"{message} {UNTIL_RELEASED}" if fault.recovery == "service" else message,
            recovery=fault.recovery,
            since=now,
            epoch=epoch,
            counted=False,
        )
        before = self.active_fault
        active = before or new
        if _precedence(new) > _precedence(active):
            active = replace(active, reason=new.reason, message=new.message, recovery=new.recovery)
        if new.from_xid and new.recovery == "reset":
            active = replace(active, epoch=epoch, was_reset=False)
        times = self.fault_times
        if fault.counts and not active.counted:
            times = (*(each for each in times if now - each < _DAY), now)
            active = _counted(active, len(times))
        active = replace(active, ended_work=active.ended_work or fault.ended_work)
        history = replace(self, active_fault=active, fault_times=times)
        if before and before.reason == active.reason and not new.from_xid:
            return history
        return history._with_record(PastFault(int(now), fault.reason), int(active.since))

    def with_past_faults(self, faults: Iterable[PastFault]) -> "FaultHistory":
        """Returns the history with `faults` among its recent ones."""
        merged = sorted({*self.recent, *faults})
        return replace(self, recent=tuple(merged[-MAX_RECENT_FAULTS:]))

    def with_links_forgotten(self) -> "FaultHistory":
        """Returns the history without the state of the NVLinks, which are slow to come up."""
        if not self.baseline:
            return self
        return replace(self, baseline=replace(self.baseline, nvlinks_down=None, has_nvswitch=False))

    def _with_record(self, record: PastFault, since: int) -> "FaultHistory":
        """Lists each reason once for the fault that began at `since`."""
        if any(each.reason == record.reason and each.time >= since for each in self.recent):
            return self
        kept = (each for each in self.recent if each != PastFault(since, RESET_NEEDED))
        return replace(self, recent=tuple(kept)).with_past_faults([record])


def _precedence(fault: ActiveFault) -> tuple[int, int, bool]:
    """Orders warnings such as heat, then the driver's bare request for a reset, then the causes."""
    if fault.reason == RESET_NEEDED and fault.recovery != "service":
        return 1, 0, False
    is_warning = fault.recovery == "retest" and not fault.from_xid
    return 0 if is_warning else 2, _BY_SEVERITY.index(fault.recovery), fault.from_xid


def _counted(fault: ActiveFault, faults_today: int) -> ActiveFault:
    if faults_today < MAX_FAULTS_PER_DAY or fault.recovery == "service":
        return replace(fault, counted=True)
    message = f"{fault.message} It has had {faults_today} faults within a day. {UNTIL_RELEASED}"
    return replace(fault, counted=True, recovery="service", message=message)
