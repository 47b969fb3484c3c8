"""Holds each GPU back until it has computed something.

Only GPUs that are not on offer are tried, so the check never competes with a pod for one.
"""

import asyncio
import time
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.agent.state import Proof, State
from gpuyard.agent.wake import Wake
from gpuyard.host.cuda.check import check
from gpuyard.host.nvml.client import Nvml, NvmlError
from gpuyard.host.scan import card_problem
from gpuyard.kubelet.resources import PodResources
from gpuyard.kubelet.rpc import KubeletError
from gpuyard.model.hardware import Card, Hardware, Problem

VALIDATING = Problem("Validating", "A CUDA vector add is running.", passing=True)

# Seconds between tries, at first and at most. A fabric is worth watching closely; a card that
# computes wrongly is not.
_WAITING = (1.0, 5.0)
_FAILING = (5.0, 300.0)


class _Trial(Struct):
    address: str
    driver_version: str
    problem: Problem = VALIDATING
    running: bool = False
    due: float = 0.0
    pause: float = 0.0


class Validation:
    def __init__(
        self, nvml: Nvml, kubelet: PodResources, state: State, on_change: Callable[[], None]
    ) -> None:
        self._nvml = nvml
        self._kubelet = kubelet
        self._state = state
        self._on_change = on_change
        self._trials: dict[str, _Trial] = {}
        self._wake = Wake()

    def review(self, hardware: Hardware) -> Hardware:
        """`hardware` with a problem on each card that is not proven, whose check this arranges.

        A card loses its proof when it has any other problem, and is checked again after it.
        """
        version = hardware.driver.version if hardware.driver else ""
        sound = {
            card.gpu.uuid: card.pci.address
            for card in hardware.cards
            if card.gpu and not card.problem and not card.gpu.mig_enabled
        }
        self._state.proofs = {
            uuid: proof
            for uuid, proof in self._state.proofs.items()
            if uuid in sound and proof.driver_version == version
        }
        self._trials = {
            uuid: self._trials.get(uuid) or _Trial(address, version)
            for uuid, address in sound.items()
            if uuid not in self._state.proofs
        }
        self._wake()
        return replace(hardware, cards=tuple(map(self._judged, hardware.cards)))

    def _judged(self, card: Card) -> Card:
        trial = self._trials.get(card.gpu.uuid) if card.gpu else None
        return replace(card, problem=trial.problem) if trial else card

    async def run(self) -> None:
        async with asyncio.TaskGroup() as checks:
            while True:
                now = time.monotonic()
                due = {u: t for u, t in self._trials.items() if not t.running and t.due <= now}
                if due:
                    await self._start(due, checks)
                await self._wake.wait(_WAITING[0] if self._trials else None)

    async def _start(self, due: dict[str, _Trial], checks: asyncio.TaskGroup) -> None:
        try:
            holders = await self._kubelet.holders()
        except KubeletError as error:
            problem = Problem("KubeletUnreachable", f"Cannot tell which GPUs are in use. {error}")
            for uuid, trial in due.items():
                self._conclude(uuid, trial, replace(problem, passing=True))
            return
        for uuid, trial in due.items():
            trial.running = True
            checks.create_task(self._try(uuid, trial, held=uuid in holders))

    async def _try(self, uuid: str, trial: _Trial, *, held: bool) -> None:
        outcome: str | Problem
        try:
            # A second context takes memory from a running job, and fails in exclusive mode.
            if held or await self._nvml.processes(trial.address):
                outcome = "InUse"
            else:
                outcome = await check(uuid, self._nvml.environment)
        except NvmlError as error:
            outcome = card_problem(trial.address, error)
        self._conclude(uuid, trial, outcome)

    def _conclude(self, uuid: str, trial: _Trial, outcome: str | Problem) -> None:
        if self._trials.get(uuid) is not trial:
            return  # The card or the driver changed under the check.
        if isinstance(outcome, str) and outcome == "InUse" and not trial.problem.passing:
            outcome = trial.problem  # Being used does not make up for a failed check.
        if isinstance(outcome, Problem):
            first, longest = _WAITING if outcome.passing else _FAILING
            trial.pause = min(max(2 * trial.pause, first), longest)
            trial.due, trial.problem, trial.running = time.monotonic() + trial.pause, outcome, False
        else:
            self._state.proofs[uuid] = Proof(trial.driver_version, outcome)
        self._on_change()
