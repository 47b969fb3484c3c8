"""The steps of one GPU's repair, with their deadlines and limits.

A repair has one reset and then at most one reboot. The times of both outlast the repair, which
limits them across repeated faults.
"""

from msgspec.structs import replace

from gpuyard.api.gpunode import EXCLUDED, GpuNodeStatus, GpuStatus
from gpuyard.api.repair import REPAIR_PREFIX, FaultStatus, RepairRecord, RepairStep, ResetStatus
from gpuyard.planner.repair.types import DAY, RepairInput, RepairPlan
from gpuyard.runtime.text import named

MAX_RESETS_PER_DAY = 3
# Evictions and reboots wait this long after a fault, for other GPUs to show the same fault.
SETTLE_SECONDS = 3
# How long the agent may take for a reset, including any wait for a process to close the GPU.
RESET_SECONDS = 600
# How long a node that stays up may take to begin an approved reboot.
REBOOT_SECONDS = 900
# How long an idle device may take to pass the CUDA check,
RETEST_SECONDS = 300
# and how long after a reset or a reboot the agent may go on reporting that it needs another.
STILL_FAULTY_SECONDS = 60
# A step's time restarts only this often, since each restart is a write.
_RESTART_CLOCK_SECONDS = 20
# The autoscaler counts on a GPU for this long in any one step.
ARRIVING_SECONDS = 600
VALIDATION_FAILED = "ValidationFailed"

_PAUSED = (
    "Evictions, reboots and replacements are paused, because many GPUs have failed together. "
    "Look for a common cause."
)


def with_reboot(record: RepairRecord, boot_id: str, now: float) -> RepairRecord:
    """The record of a GPU whose node is drained, to be stored with the approval of the reboot."""
    at = int(now)
    return replace(record, step="Rebooting", since=at, boot_id=boot_id, rebooted_at=at, failure="")


def is_warning(fault: FaultStatus) -> bool:
    """Whether the fault is one such as heat, which ends no work and passes with no repair."""
    return fault.needs == "retest" and not fault.ended_work


def holders_of(status: GpuNodeStatus, gpu: GpuStatus, mig_device: str = "") -> set[str]:
    """The pods that the agent reports on one MIG device, or else anywhere on the GPU."""
    slices = [each.uuid for instance in gpu.instances for each in instance.slices]
    slices += [fault.mig_device for fault in gpu.active_faults]
    uuids = [mig_device] if mig_device else [gpu.uuid, *slices]
    return {key for uuid in uuids for key in status.holders.get(uuid, ())}


def is_open(record: RepairRecord | None) -> bool:
    """Whether the record is of a repair that has not ended in recovery."""
    return record is not None and record.step != "Recovered"


_Next = tuple[RepairStep, str]
_REBOOTING: _Next = "Rebooting", "The node is drained, and its agent reboots it."


class GpuRepair:
    """Plans for one GPU. The methods return the next step, and note what they learn in `record`."""

    def __init__(self, node: RepairInput, gpu: GpuStatus) -> None:
        self.node, self.gpu, self.now = node, gpu, int(node.now)
        self.stored = stored = node.spec.repairs.get(gpu.uuid)
        self.record = stored or RepairRecord(step="Recovered", since=self.now)
        if stored and not is_open(stored):
            self.record = replace(stored, reset_id="", boot_id="", failure="", noticed_at=0)
        self.attempted = bool(self.record.reset_id or self.record.boot_id)
        self.faults = gpu.active_faults
        self.serious = [fault for fault in self.faults if not is_warning(fault)]
        if self.attempted and not self.faults and gpu.reason == VALIDATION_FAILED:
            self.faults = (FaultStatus(reason=gpu.reason, since=0, needs="retest"),)
            self.serious = list(self.faults)
        self.holders = sorted(holders_of(node.status, gpu) & node.pods.keys())
        ended = self._pods_whose_work_ended()
        self.protected = {key: why for key in ended if (why := node.pods[key].protection)}
        self.evict = tuple(key for key in ended if key not in self.protected)

    def plan(self) -> RepairPlan:
        if not (self.faults or self.gpu.fault or self._may_be_returning()):
            return self._result("Recovered", "The GPU has no fault any more.")
        if why := self._why_not_allowed():
            self._cancel()
            return self._result("NotAllowed", why)
        if not (self.serious or is_open(self.stored)):
            return self._result(*self._await_retest())
        self._note_faults()
        before = self.record
        step, message = self._next()
        leaving = set(self.holders) <= {*self.evict, *self._terminating()}
        arriving = bool(self.serious or step != "Retesting") and (
            step in ("Resetting", "Verifying", "Draining", "Rebooting", "Retesting")
            or (step == "Evicting" and leaving and not self._is_beyond_repair())
        )
        if self.node.unavailable:
            # Deadlines do not run meanwhile, since each counts from the start of its step.
            self.record = before
            rebooting = "The node was drained for a reboot. " if step == "Rebooting" else ""
            step, message = "Suspended", f"{rebooting}Repair waits. {self.node.unavailable}"
        plan = self._result(step, message)
        outstanding = self.record.reset_id and not (self.record.failure or self.record.boot_id)
        evicting = not (self.node.paused or self.node.unavailable)
        return replace(
            plan,
            evict=self.evict if evicting else (),
            evict_at=self.record.noticed_at + SETTLE_SECONDS,
            protected=self.protected,
            reset=self.record.reset_id if outstanding else "",
            arriving=arriving and self._seconds_in(step) < ARRIVING_SECONDS,
        )

    def _result(self, step: RepairStep, message: str) -> RepairPlan:
        record = self.stored
        if is_open(record) or (self.serious and step != "NotAllowed"):
            record = replace(self.record, step=step, since=self.now - self._seconds_in(step))
        return RepairPlan(gpu=self.gpu, step=step, message=message, record=record)

    def _seconds_in(self, step: RepairStep) -> int:
        seconds = self.now - self.stored.since if self.stored and self.stored.step == step else 0
        # The agent cannot run a CUDA check during another GPU's reset, so the time limit restarts.
        if step in ("Verifying", "Retesting") and seconds >= _RESTART_CLOCK_SECONDS:
            others = (gpu.last_reset for gpu in self.node.status.gpus if gpu.uuid != self.gpu.uuid)
            if any(reset and reset.state == "Running" for reset in others):
                return 0
        return seconds

    def _pods_whose_work_ended(self) -> list[str]:
        return sorted(
            {
                key
                for fault in self.faults
                if fault.ended_work
                for key in holders_of(self.node.status, self.gpu, fault.mig_device)
                if (pod := self.node.pods.get(key)) and not pod.terminating
                if pod.started is not None and pod.started <= fault.since
            }
        )

    def _terminating(self) -> list[str]:
        return [key for key in self.holders if self.node.pods[key].terminating]

    def _needs(self, remedy: str) -> bool:
        return any(fault.needs == remedy for fault in self.faults)

    def _is_beyond_repair(self) -> bool:
        no_reboot = self.node.policy.repair.up_to != "reboot"
        return self._needs("service") or (no_reboot and self._needs("reboot"))

    def _may_be_returning(self) -> bool:
        """Whether a GPU with no fault is still on its way back from a reset or a reboot."""
        waiting = self.attempted and self.gpu.state != "Ready" and not self.record.failure
        return waiting and self._seconds_in("Verifying") < RETEST_SECONDS

    def _why_not_allowed(self) -> str:
        node, gpu = self.node, self.gpu
        excluded = gpu.reason == EXCLUDED or {gpu.index, gpu.uuid} & set(node.policy.exclude)
        causes = (
            (gpu.uuid in node.spec.quarantine, "the GPU is quarantined"),
            (excluded, "the GpuPolicy excludes the GPU"),
            (node.status.read_only, "the node has the file /etc/gpuyard/read-only"),
            (node.policy_invalid, "the node's GpuPolicy is invalid"),
            (node.policy.repair.up_to == "none", "the GpuPolicy has repair.upTo: none"),
            (gpu.fault and not gpu.active_faults, "the agent does not report what the fault needs"),
        )
        return next((f"The GPU is not repaired, because {why}." for has, why in causes if has), "")

    def _cancel(self) -> None:
        """Gives up a reset or a reboot that has not begun. Both still count towards the limits."""
        reset = self._reset_status()
        if not (self.record.failure or (reset and reset.state != "Waiting")):
            self.record = replace(self.record, reset_id="")
        if self.record.boot_id and not self.record.failure:
            self._note_failure("The repair was stopped during a reboot.")

    def _note_faults(self) -> None:
        record = self.record
        latest = max((fault.since for fault in self.faults), default=0)
        if latest > record.fault_since or not record.noticed_at:
            self.record = replace(record, fault_since=latest, noticed_at=self.now)

    def _reset_status(self) -> ResetStatus | None:
        last = self.gpu.last_reset
        return last if last and last.id == self.record.reset_id else None

    def _next(self) -> _Next:
        self._adopt_manual_reset()
        if (self.record.boot_id or self.record.reset_id) and not self.record.failure:
            attempt = self._await_reboot if self.record.boot_id else self._await_reset
            if waiting := attempt():
                return waiting
        if not self.serious:
            return self._await_retest()
        if self._needs("service"):
            return self._await_evictions() or self._fail("The GPU needs service.")
        if self.record.failure or self._needs("reboot"):
            return self._await_evictions() or self._reboot()
        if waiting := self._await_pods():
            return waiting
        if not self._needs("reset") and self._seconds_in("Retesting") < RETEST_SECONDS:
            return "Retesting", "The GPU returns to service once it passes the CUDA check."
        return self._reset()

    def _adopt_manual_reset(self) -> None:
        """Follows a `gpuyard gpu reset` as if it were the repair's own, so there is no second."""
        request, last = self.node.spec.approved_resets.get(self.gpu.uuid), self.gpu.last_reset
        if request and request.by and request.id != self.record.reset_id:
            done = last and last.id == request.id and last.state not in ("Waiting", "Running")
            rebooting = self.record.boot_id and not self.record.failure
            if not (done or rebooting):
                self.record = replace(self.record, reset_id=request.id, boot_id="", failure="")

    def _await_reboot(self) -> _Next | None:
        """Waits for an approved reboot. Returns None once `record.failure` has its outcome."""
        if self.record.boot_id != self.node.status.boot_id:
            return self._verify("reboot")
        if self.node.policy.repair.up_to != "reboot":
            self._note_failure("The GpuPolicy no longer allows the reboot.")
        elif self._seconds_in("Rebooting") < REBOOT_SECONDS:
            return _REBOOTING
        else:
            self._note_failure(f"The node did not reboot within {REBOOT_SECONDS // 60} minutes.")
        return None

    def _await_reset(self) -> _Next | None:
        """Waits for an approved reset. Returns None once that has failed or been given up."""
        record, reset = self.record, self._reset_status()
        state, detail = (reset.state, reset.message[:300]) if reset else ("Waiting", "")
        by_hand = not record.reset_id.startswith(REPAIR_PREFIX)
        withdrawn = self.gpu.uuid not in self.node.spec.approved_resets
        waited = min(self._seconds_in("Resetting"), self.now - max(record.resets, default=0))
        if state == "Succeeded":
            return self._verify("reset")
        if by_hand and (state in ("Refused", "Failed") or (withdrawn and state == "Waiting")):
            self.record = replace(record, reset_id="")
        elif state == "Waiting" and self.holders:
            # A pod has taken another slice. A reset that never began does not count.
            if by_hand:
                return self._await_pods()
            self.record = replace(record, reset_id="", resets=record.resets[:-1])
        elif state == "Failed" and self._may_reset_again():
            self.record = replace(record, reset_id="")
        elif state in ("Refused", "Failed"):
            outcome = "was refused" if state == "Refused" else "failed"
            self._note_failure(f"The reset {outcome}. {detail}")
        elif waited < RESET_SECONDS:
            return "Resetting", detail or "The agent resets the GPU."
        else:
            self._note_failure(f"No reset ended within {RESET_SECONDS // 60} minutes. {detail}")
        return None

    def _may_reset_again(self) -> bool:
        """Whether a reset that was cut short, as by a restart of the agent, gets its second try."""
        resets = self._recent_resets()
        tries = sum(time >= self.record.noticed_at for time in resets)
        return tries < 2 and len(resets) < MAX_RESETS_PER_DAY

    def _recent_resets(self) -> tuple[int, ...]:
        return tuple(time for time in self.record.resets if self.now - time < DAY)

    def _note_failure(self, failure: str) -> None:
        self.record = replace(self.record, failure=failure.strip())

    def _verify(self, attempt: str) -> _Next | None:
        testable = all(fault.needs == "retest" for fault in self.faults)
        if self._seconds_in("Verifying") < (RETEST_SECONDS if testable else STILL_FAULTY_SECONDS):
            return "Verifying", f"After the {attempt}, the GPU has to pass the CUDA check."
        self._note_failure(f"A {attempt} did not help.")
        return None

    def _await_retest(self) -> _Next:
        message = "No pod is evicted. Once the signal has ended, the idle device is tested again."
        return "Retesting", message

    def _await_evictions(self) -> _Next | None:
        if not self.evict:
            return None
        if self.node.paused:
            return "Paused", _PAUSED
        pods = named("pod", self.evict)
        return "Evicting", f"Repair evicts {pods} as soon as PodDisruptionBudgets allow."

    def _await_pods(self) -> _Next | None:
        """Waits until no pod holds any part of the GPU."""
        if waiting := self._await_evictions():
            return waiting
        for key, protection in self.protected.items():
            return "WaitingForPods", f"Repair waits for pod {key}, which {protection}. Delete it."
        if working := [key for key in self.holders if key not in self._terminating()]:
            pods = named("pod", working)
            return "WaitingForPods", f"Repair waits for {pods}, which it does not evict, to end."
        if self.holders:
            return "Evicting", f"Repair waits for {named('pod', self.holders)} to terminate."
        return None

    def _reset(self) -> _Next:
        recent = self._recent_resets()
        if len(recent) >= MAX_RESETS_PER_DAY:
            return self._fail(f"The GPU keeps failing, after {len(recent)} resets within a day.")
        reset_id = f"{REPAIR_PREFIX}{self.now}-{len(recent) + 1}"
        self.record = replace(self.record, reset_id=reset_id, resets=(*recent, self.now))
        return "Resetting", "The agent resets the GPU."

    def _reboot(self) -> _Next:
        node, record = self.node, self.record
        cause = record.failure or "The driver asks for a reboot."
        if record.boot_id:
            return self._fail(cause)
        if node.policy.repair.up_to != "reboot":
            return self._fail(
                f"{cause} Reboot the node, or set the GpuPolicy's repair.upTo: reboot."
            )
        for other in node.spec.repairs.values():
            if other.step == "Rebooting" and other.boot_id == node.status.boot_id:
                self.record = with_reboot(record, other.boot_id, self.now)
                return _REBOOTING
        if any(self.now - each.rebooted_at < DAY for each in node.spec.repairs.values()):
            return self._fail(f"{cause} The node has been rebooted for a repair within a day.")
        if not node.status.boot_id:
            return self._fail(
                f"{cause} The agent reports no boot ID, so it cannot reboot the node."
            )
        if node.paused:
            return "Paused", _PAUSED
        # The pods on a GPU's other slices are never harmed for the fault of one slice.
        if all(fault.mig_device for fault in self.serious) and (waiting := self._await_pods()):
            return waiting
        if node.drain_veto:
            return "WaitingForPods", f"{cause} The reboot is blocked. {node.drain_veto}"
        return (
            "Draining",
            f"{cause} The node is drained and rebooted, within the disruption budget.",
        )

    def _fail(self, cause: str) -> _Next:
        device = "slice" if all(fault.mig_device for fault in self.faults) else "GPU"
        return "Failed", f"The {device} stays out of service. {cause}"
