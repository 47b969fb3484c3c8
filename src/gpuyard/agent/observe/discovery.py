"""Keeps the agent's picture of the hardware current."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from msgspec.structs import replace

from gpuyard.agent.checkpoint import Checkpoint
from gpuyard.agent.timings import Timings
from gpuyard.errors import GpuyardError
from gpuyard.host import devices, reslice, telemetry
from gpuyard.host.nvml.client import Nvml, NvmlError, NvmlTimeout
from gpuyard.host.scan import Scanner, card_problem
from gpuyard.model import problems
from gpuyard.model.hardware import Card, Hardware, Problem
from gpuyard.model.health import HealthSample
from gpuyard.model.topology import Link
from gpuyard.runtime.trigger import Trigger

log = logging.getLogger(__name__)

_VITALS_SECONDS = 10.0
_RESYNC_SECONDS = 60.0
_HANG_SECONDS = 2.0
# While something is wrong, full scans come this often at first, and slow down to the second.
_RETRY_SECONDS = (0.5, 5.0)


class Discovery:
    """`hardware` is None until the first scan. `on_change` is called after each."""

    def __init__(
        self, scanner: Scanner, state: Checkpoint, timings: Timings, on_change: Callable[[], None]
    ) -> None:
        self.hardware: Hardware | None = None
        self.links: list[Link] = []
        self.vitals: dict[str, HealthSample] = {}
        self.last_scan = time.monotonic()
        self.wake = Trigger()
        self._scanner = scanner
        self._state = state
        self._timings = timings
        self._on_change = on_change
        self._linked: set[str] = set()
        self._hung: dict[str, Problem] = {}
        self._hands_off: Problem | None = None
        self._turn = asyncio.Lock()
        self._scanned = asyncio.Event()

    def hands_off(self, why: Problem | None) -> None:
        """While there is a reason, NVML stays closed and every card has that problem."""
        if why != self._hands_off:
            self._hands_off = why
            self._scanner.nvml.may_start = why is None
            self.wake()

    def forget(self, address: str) -> None:
        """Stop reporting a card as lost, if it is no longer on the bus."""
        if address not in {card.address for card in self._scanner.cards()}:
            self._state.cards.pop(address, None)
            self.wake()

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Keep off the cards while they are changed, and leave once a scan has shown the result."""
        async with self._turn:
            yield
            self._scanned.clear()
        self.wake()
        await self._scanned.wait()

    async def run(self) -> None:
        first, slowest = _RETRY_SECONDS
        retry = first
        async with asyncio.TaskGroup() as self._probes:
            for card in self._state.cards.values():
                self._note_hang(card.pci.address, card.problem)
            try:
                while True:
                    async with self._turn:
                        with self._timings.of("scan"):
                            hardware = self.hardware = await self._scan()
                        self._scanned.set()
                    self.last_scan = time.monotonic()
                    self._on_change()
                    wrong = any(c.problem and not c.problem.transient for c in hardware.cards)
                    retry = min(retry * 1.5, slowest) if wrong else first
                    await self._watch(hardware, retry if wrong else _RESYNC_SECONDS)
            finally:
                self._scanner.nvml.close()

    async def _scan(self) -> Hardware:
        if self._hands_off:
            await reslice.release(self._scanner.nvml)
            hardware = Hardware(cards=tuple(map(Card, self._scanner.cards()))).failed(
                self._hands_off
            )
        else:
            hardware = await self._scanner.scan(avoid=self._hung)
        if hardware.driver and (problem := await self._prepare(hardware, hardware.driver.root)):
            hardware = hardware.failed(problem)
        for card in hardware.cards:
            self._note_hang(card.pci.address, card.problem)
        hardware = await self._read_vitals(hardware)
        await self._learn_links([card.pci.address for card in hardware.cards if not card.problem])
        self._state.cards = remember(hardware.cards, self._state.cards)
        return replace(hardware, cards=tuple(self._state.cards.values()))

    async def _prepare(self, hardware: Hardware, driver_root: str) -> Problem | None:
        root = self._scanner.root
        if problem := await devices.load_uvm(root, driver_root):
            return problem
        try:
            nodes = devices.wanted_nodes(root, [card.gpu for card in hardware.cards if card.gpu])
            # The node's for pods, and our own for the CUDA check.
            for dev in (root / "/dev", Path("/dev")):
                devices.make_nodes(root, dev, nodes)
        except (OSError, GpuyardError) as error:
            return problems.not_prepared(error)
        return None

    async def _learn_links(self, addresses: list[str]) -> None:
        if len(addresses) < 2 or self._linked.issuperset(addresses):
            return
        self._linked = set(addresses)
        try:
            self.links = await self._scanner.nvml.links(addresses)
        except NvmlError as error:
            log.warning("Cannot read the topology (%s). It is only a hint, so going on.", error)

    async def _watch(self, hardware: Hardware, seconds: float) -> None:
        """Return after `seconds`, or sooner if a cheap look says that a full scan is due."""
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            if await self.wake.wait(min(left, _VITALS_SECONDS)):
                return
            if hardware.driver and self._scanner.driver_changed():
                return
            before = dict(self.vitals)
            async with self._turn:
                if await self._read_vitals(hardware) != hardware:
                    return
            if self.vitals != before:
                self._on_change()

    async def _read_vitals(self, hardware: Hardware) -> Hardware:
        """`hardware` with a problem on each card that does not give them."""
        failed = {}
        sound = {c.pci.address: c.gpu.uuid for c in hardware.cards if c.gpu and not c.problem}
        for address, uuid in sound.items():
            try:
                self.vitals[address] = await telemetry.vitals(self._scanner.nvml, address)
            except NvmlError as error:
                failed[uuid] = card_problem(address, error)
                self._note_hang(address, failed[uuid])
        await telemetry.listen(self._scanner.nvml, (a for a, u in sound.items() if u not in failed))
        return hardware.with_problems(failed)

    def _note_hang(self, address: str, problem: Problem | None) -> None:
        if problem and problem.reason == problems.HUNG and address not in self._hung:
            self._hung[address] = problem
            self._probes.create_task(self._outlast_hang(address))

    async def _outlast_hang(self, address: str) -> None:
        """Try the card from a child of its own, so that the other cards never wait behind it."""
        while not self._hands_off:
            await asyncio.sleep(_HANG_SECONDS)
            nvml = Nvml(self._scanner.nvml.environment)
            try:
                await nvml.ping(address)
                break
            except NvmlTimeout:
                await nvml.wait_closed()
            except NvmlError:
                break  # An answer, if a bad one: the scan will say what it means.
            finally:
                nvml.close()
        del self._hung[address]
        self.wake()


def remember(seen: tuple[Card, ...], known: dict[str, Card]) -> dict[str, Card]:
    """`seen` by address, with the identities and the vanished cards that only `known` has."""
    answering = {card.gpu.uuid for card in seen if card.gpu}
    known = {at: card for at, card in known.items() if card.gpu and card.gpu.uuid not in answering}
    cards = {at: replace(card, problem=problems.lost(at)) for at, card in known.items()}
    for card in seen:
        before = known.get(card.pci.address)
        same = before and before.pci.device == card.pci.device
        if before and same and not card.gpu and not card.pci.passed_through:
            card = replace(card, gpu=before.gpu)
        cards[card.pci.address] = card
    cards = dict(sorted(cards.items()))
    gpus = {at: card.gpu for at, card in cards.items() if card.gpu}
    if any(gpu.uuid not in answering for gpu in gpus.values()):
        # NVML closes the gap, and a policy's indices would then name the neighbours.
        for index, (at, gpu) in enumerate(gpus.items()):
            cards[at] = replace(cards[at], gpu=replace(gpu, index=index))
    return cards
