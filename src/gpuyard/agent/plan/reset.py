"""Decides the next step of each requested GPU reset.

A step is saved in the checkpoint before the actuator takes it, so a restarted agent goes on from
that step. After the last step the card is like any other: it waits for its fabric, is retested if
it had a fault, is partitioned, and passes the CUDA check before it is advertised.
"""

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.agent.checkpoint import Checkpoint
from gpuyard.agent.observed import Observed
from gpuyard.agent.reset_state import ResetAction, ResetRecord, ResetStep, StepProgress
from gpuyard.api.gpunode import GpuNodeSpec
from gpuyard.api.mig import MigConfig
from gpuyard.api.names import READ_ONLY
from gpuyard.api.repair import ResetRequest, ResetStatus
from gpuyard.model import health, problems
from gpuyard.model.hardware import Card, Gpu, Hardware
from gpuyard.model.health import Fault
from gpuyard.model.profiles import slice_counts

# How long a reset waits for pods and processes to leave the card.
WAIT_SECONDS = 300
# How long the NVML child may take to restart. The actuator has the other steps' deadlines.
_RESTART_SECONDS = 300
_DETACHED: tuple[ResetStep, ...] = ("detach", "disable-persistence", "reset", "restore-persistence")
_UNDER_WAY = (*_DETACHED, "attach")
_INTERRUPTED = "The agent was stopped during the reset, and does not repeat it."


class ResetPlan(Struct, frozen=True):
    """The state of the node's resets. The mappings are by GPU UUID."""

    records: dict[str, ResetRecord]
    actions: dict[str, ResetAction]
    statuses: dict[str, ResetStatus]
    # The PCI addresses of the cards to stop advertising.
    withdrawn: set[str]


def plan_resets(
    observed: Observed, saved: Checkpoint, spec: GpuNodeSpec, hardware: Hardware
) -> ResetPlan:
    """Moves each card's reset on by the steps that have ended."""
    plan = ResetPlan({}, {}, {}, set())
    present = {card.gpu.uuid for card in hardware.cards if card.gpu}
    for card in hardware.cards:
        if not (gpu := card.gpu):
            continue
        # NVML and nvidia-smi open every card, so only one card at a time gets beyond waiting.
        others = saved.resets | plan.records
        busy = any(others[uuid].step in _UNDER_WAY for uuid in others.keys() & present - {gpu.uuid})
        request, before = spec.approved_resets.get(gpu.uuid), saved.resets.get(gpu.uuid)
        reset = _CardReset(observed, saved, hardware, card, gpu, request, busy)
        if not (record := reset.next_record(before)):
            continue
        plan.records[gpu.uuid], plan.statuses[gpu.uuid] = record, reset.status(record)
        if reset.may_act(record):
            files = observed.scan.driver_files
            plan.actions[gpu.uuid] = ResetAction(record, card, files)
        if record.step != "done":
            plan.withdrawn.add(card.pci.address)
    return plan


def detached_addresses(checkpoint: Checkpoint) -> frozenset[str]:
    """Returns the PCI addresses of the cards that the agent must not open."""
    uuids = {uuid for uuid, record in checkpoint.resets.items() if record.step in _DETACHED}
    cards = checkpoint.cards.items()
    return frozenset(address for address, card in cards if card.gpu and card.gpu.uuid in uuids)


class _CardReset(Struct, frozen=True):
    """What one reconcile knows about the reset of one card."""

    observed: Observed
    saved: Checkpoint
    hardware: Hardware
    card: Card
    gpu: Gpu
    request: ResetRequest | None
    other_reset_running: bool

    def next_record(self, record: ResetRecord | None) -> ResetRecord | None:
        if self.request and (
            not record or (record.step == "done" and record.id != self.request.id)
        ):
            record = self._new_record(self.request.id, record)
        if not record:
            return None
        if record.boot_id != self.saved.boot_id:
            record = self._after_reboot(record)
        match record.step:
            case "wait":
                return self._after_waiting(record)
            case "detach" | "disable-persistence":
                return self._after_preparing(record)
            case "reset":
                return self._after_resetting(record)
            case "restore-persistence":
                return self._after_restoring(record)
            case "attach":
                return self._after_attaching(record)
        return record

    def may_act(self, record: ResetRecord) -> bool:
        """Returns whether the actuator has something to do for the record's step."""
        if record.step == "wait":
            return not self._obstacle()
        if record.step == "detach":
            # With the reset in the status, an agent that loses its checkpoint does not repeat it.
            reported = self._reported()
            announced = reported == ResetStatus(id=record.id, state="Running")
            return announced and self._is_detached()
        return record.step in _DETACHED

    def status(self, record: ResetRecord) -> ResetStatus:
        if record.step == "done":
            return ResetStatus(id=record.id, state=record.outcome, message=record.message)
        if record.step == "wait":
            return ResetStatus(id=record.id, state="Waiting", message=self._waiting_for(record))
        return ResetStatus(id=record.id, state="Running")

    def _new_record(self, request_id: str, last: ResetRecord | None) -> ResetRecord:
        record = ResetRecord(id=request_id, since=self.observed.time, boot_id=self.saved.boot_id)
        record = replace(record, mig_config=_mig_config(self.gpu))
        if last:
            # What an earlier reset has yet to restore is not forgotten.
            persistence = last.restore_persistence and last.boot_id == self.saved.boot_id
            config = last.mig_config or record.mig_config
            record = replace(record, mig_config=config, restore_persistence=persistence)
        reported = self._reported()
        if not reported or reported.id != request_id or reported.state == "Waiting":
            return record
        if reported.state == "Running":
            return replace(record, step="done", message=_INTERRUPTED)
        return replace(record, step="done", outcome=reported.state, message=reported.message)

    def _after_reboot(self, record: ResetRecord) -> ResetRecord:
        """A boot sets the persistence mode anew, and completes a reset that had begun."""
        record = replace(record, boot_id=self.saved.boot_id, restore_persistence=False)
        if record.step in ("wait", "detach", "disable-persistence"):
            return self._go(record, "wait")
        if record.step == "reset":
            message = "The node rebooted during the reset."
            record = replace(record, outcome="Succeeded", message=message)
        return record if record.step == "done" else self._go(record, "attach")

    def _after_waiting(self, record: ResetRecord) -> ResetRecord:
        if refusal := self._refusal(record):
            return replace(record, step="done", outcome="Refused", message=refusal)
        progress = self._progress(record)
        if progress and progress.state == "Succeeded" and not self._obstacle():
            mig_config = record.mig_config or _mig_config(self.gpu)
            record = replace(record, mig_config=mig_config, showed_fault=bool(self._signals()))
            return self._go(record, "detach")
        if self.other_reset_running and self._is_overdue(record, WAIT_SECONDS / 2):
            # The other card's reset has deadlines of its own, and must not use up this one's.
            return self._go(record, "wait")
        if self._is_overdue(record, WAIT_SECONDS):
            message = f"{self._waiting_for(record)} The reset gave up after {WAIT_SECONDS} s."
            return replace(record, step="done", outcome="Refused", message=message.strip())
        return record

    def _after_preparing(self, record: ResetRecord) -> ResetRecord:
        progress = self._progress(record)
        if progress and progress.state == "Running":
            return record
        # A restarted agent has to learn first that the card is still free.
        obstacle, refusal = self._obstacle(), self._refusal(record)
        if not refusal and self._is_overdue(record, _RESTART_SECONDS):
            refusal = obstacle or "The agent could not close the GPU and report that in time."
        if refusal:
            return self._undo(replace(record, outcome="Refused", message=refusal))
        if obstacle or not progress:
            return record
        if progress.state != "Succeeded":
            return self._undo(replace(record, outcome=progress.state, message=progress.message))
        if record.step == "detach" and progress.persistence_mode:
            return self._go(replace(record, restore_persistence=True), "disable-persistence")
        return self._go(record, "reset")

    def _after_resetting(self, record: ResetRecord) -> ResetRecord:
        # The actuator reports a step from the moment that it is given the step.
        if not (progress := self._progress(record)):
            record = replace(record, outcome="Failed", message=_INTERRUPTED, interrupted=True)
        elif progress.state == "Running":
            return record
        else:
            record = replace(record, outcome=progress.state, message=progress.message)
        return self._undo(record)

    def _undo(self, record: ResetRecord) -> ResetRecord:
        needed = record.restore_persistence or record.interrupted
        return self._go(record, "restore-persistence" if needed else "attach")

    def _after_restoring(self, record: ResetRecord) -> ResetRecord:
        progress = self._progress(record)
        if not progress or progress.state == "Running":
            return record
        if progress.state == "Succeeded":
            return self._go(replace(record, restore_persistence=False), "attach")
        message = f"{record.message} Persistence mode is still off. {progress.message}".strip()
        return self._go(replace(record, message=message), "attach")

    def _after_attaching(self, record: ResetRecord) -> ResetRecord:
        """The outcome is reported together with the card's health after the reset."""
        if self._is_detached() and not self._is_overdue(record, _RESTART_SECONDS):
            return record
        recovered = record.showed_fault and not (self.card.problem or self._signals())
        if record.interrupted and recovered:
            message = record.message.removeprefix(_INTERRUPTED).strip()
            record = replace(record, outcome="Succeeded", message=message)
        return self._go(record, "done")

    def _refusal(self, record: ResetRecord) -> str:
        """Returns why the reset must not be tried at all, or an empty string."""
        if not self.request or self.request.id != record.id:
            return "The request was withdrawn before the reset began."
        if self.observed.read_only:
            return f"The node is read-only: the file {READ_ONLY} forbids resets."
        if error := self.observed.checkpoint_error:
            return f"The agent cannot record the reset. {error}"
        if self.card.problem and self.card.problem.reason == problems.LOST:
            return "The GPU has fallen off the bus, where no reset reaches it. Reboot the node."
        if any(signal.recovery == "reboot" for signal in self._signals()):
            return "The driver asks for a reboot, for which a reset is no substitute."
        return ""

    def _obstacle(self) -> str:
        """Returns what keeps the card from being reset now, apart from its processes."""
        backend = self.observed.backend
        uuids = {self.gpu.uuid, *self.gpu.slice_uuids}
        if self.hardware.problem:
            return self.hardware.problem.message
        if not self.observed.cluster or backend.allocations is None:
            return "The agent does not know yet which pods hold the GPU."
        if pods := sorted({each.pod for each in backend.allocations if each.uuid in uuids}):
            return f"The GPU is held by {', '.join(f'pod {pod}' for pod in pods)}."
        published = backend.published
        wanted = not published or any(device.uuid in uuids for device in published.devices)
        if wanted or uuids & backend.in_service:
            return backend.waiting_for or "The GPU is being withdrawn from kubelet."
        if (mig := self.observed.mig.get(self.card.pci.address)) and mig.running:
            return "The GPU is being partitioned."
        return "Another GPU of the node is being reset." if self.other_reset_running else ""

    def _waiting_for(self, record: ResetRecord) -> str:
        progress = self._progress(record)
        return self._obstacle() or (progress.message if progress else "")

    def _progress(self, record: ResetRecord) -> StepProgress | None:
        progress = self.observed.resets.get(self.gpu.uuid)
        current = progress and (progress.request_id, progress.step) == (record.id, record.step)
        return progress if current else None

    def _reported(self) -> ResetStatus | None:
        gpus = self.observed.gpu_node.status.gpus if self.observed.gpu_node else ()
        return next((each.last_reset for each in gpus if each.uuid == self.gpu.uuid), None)

    def _signals(self) -> list[Fault]:
        """Returns the faults that the card showed when it was last read."""
        sample = self.observed.scan.health_samples.get(self.card.pci.address)
        return [f for f in health.faults(sample, sample) if not f.transient] if sample else []

    def _is_detached(self) -> bool:
        return self.card.pci.address in self.observed.scan.detached

    def _is_overdue(self, record: ResetRecord, seconds: float) -> bool:
        return self.observed.time - record.since > seconds

    def _go(self, record: ResetRecord, step: ResetStep) -> ResetRecord:
        return replace(record, step=step, since=self.observed.time)


def _mig_config(gpu: Gpu) -> MigConfig | None:
    """Returns the config to restore after a reset, which also applies a pending MIG mode."""
    mig = gpu.mig_enabled != gpu.mig_pending
    return MigConfig(mig=True, slices=slice_counts(gpu)) if mig else None
