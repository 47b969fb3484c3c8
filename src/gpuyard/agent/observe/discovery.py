"""Scans the node's cards and driver, and polls each card's health between scans."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from pathlib import Path

from msgspec.structs import replace

from gpuyard.agent.observed import Scan
from gpuyard.agent.timings import Timings
from gpuyard.errors import GpuyardError
from gpuyard.host import devices, reslice, telemetry
from gpuyard.host.nvml.client import Nvml, NvmlError, NvmlTimeout
from gpuyard.host.scan import Scanner, card_problem
from gpuyard.model import problems
from gpuyard.model.hardware import Card, Hardware, Problem
from gpuyard.model.health import HealthSample
from gpuyard.model.topology import Link
from gpuyard.runtime.backoff import Backoff
from gpuyard.runtime.clock import Clock
from gpuyard.runtime.trigger import Trigger

log = logging.getLogger(__name__)

_HEALTH_POLL_SECONDS = 10.0
_RESYNC_SECONDS = 60.0
_HUNG_CARD_POLL_SECONDS = 2.0
# A card whose MIG change takes this long may hang. Health polls take as long to find a hang.
_SLOW_CHANGE_SECONDS = 15.0
# Between full scans while a card has a problem.
_RESCAN_BACKOFF = Backoff(0.75, 5.0, factor=1.5)


class Discovery:
    """Keeps `scan` current, and calls `on_change` after each change. It is None at first."""

    def __init__(
        self,
        scanner: Scanner,
        known_cards: Mapping[str, Card],
        timings: Timings,
        clock: Clock,
        on_change: Callable[[], None],
    ) -> None:
        self.scan: Scan | None = None
        # By PCI address: the cards of the last scan, or of the checkpoint before the first.
        self.known_cards = dict(known_cards)
        self.last_scan_time = clock.monotonic()
        self.rescan = Trigger()
        self._scanner = scanner
        self._timings = timings
        self._clock = clock
        self._on_change = on_change
        self._samples: dict[str, HealthSample] = {}
        self._links: tuple[Link, ...] = ()
        self._linked_addresses: set[str] = set()
        self._hung: dict[str, Problem] = {}
        self._handover: Problem | None = None
        self._detached: frozenset[str] = frozenset()
        self._before_reset: Mapping[str, Card] = {}
        self._lock = asyncio.Lock()
        self._scanned = asyncio.Event()

    def set_handover(self, reason: Problem | None) -> None:
        """Closes NVML while there is a reason. Scans then give every card that problem."""
        if reason != self._handover:
            self._handover = reason
            self._scanner.nvml.may_start = reason is None
            self.rescan()

    def set_detached(self, addresses: frozenset[str]) -> None:
        """Keeps these cards closed for a reset. `Scan.detached` says when that is so.

        NVML opens all cards or none. So meanwhile the others stay as the last scan found them.
        """
        if addresses != self._detached:
            self._detached = addresses
            self.rescan()

    def forget(self, address: str) -> None:
        """Stops reporting a card as lost, if it is no longer on the bus."""
        if address not in {card.address for card in self._scanner.cards()}:
            self.known_cards.pop(address, None)
            self.rescan()

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Suspends scans while the block changes cards, and ends once a scan shows the result."""
        while True:
            await self._scanner.nvml.until_attached()
            async with self._lock:
                # Only a scan attaches NVML again, so the block must not wait for that.
                if not self._scanner.nvml.detached:
                    yield
                    self._scanned.clear()
                    break
        self.rescan()
        await self._scanned.wait()

    @contextlib.contextmanager
    def changing(self, address: str) -> Iterator[None]:
        """Within `paused`, withdraws this card until the next scan if its change takes long."""
        timer = asyncio.get_running_loop().call_later(
            _SLOW_CHANGE_SECONDS, self._mark_slow, address
        )
        try:
            yield
        finally:
            timer.cancel()

    def _mark_slow(self, address: str) -> None:
        if self.scan and (gpu := self.known_cards[address].gpu):
            hardware = self.scan.hardware.with_problems({gpu.uuid: problems.SLOW_MIG_CHANGE})
            self.scan = replace(self.scan, hardware=hardware)
            self._on_change()

    async def run(self) -> None:
        failures = 0
        async with asyncio.TaskGroup() as self._hung_card_polls:
            for card in self.known_cards.values():
                self._note_if_hung(card.pci.address, card.problem)
            try:
                while True:
                    async with self._lock:
                        with self._timings.measure("scan"):
                            scan = self.scan = await self._scan()
                        self._scanned.set()
                    self.last_scan_time = self._clock.monotonic()
                    self._on_change()
                    broken = any(c.problem and not c.problem.transient for c in scan.hardware.cards)
                    failures = failures + 1 if broken else 0
                    delay = _RESCAN_BACKOFF.delay(failures) if broken else _RESYNC_SECONDS
                    await self._poll_health(scan, delay)
            finally:
                self._scanner.nvml.close()

    async def _scan(self) -> Scan:
        nvml, detached = self._scanner.nvml, self._detached
        if self.scan and not nvml.detached:
            self._before_reset = self.known_cards
        if self._handover or bool(detached) != nvml.detached:
            nvml.detached = bool(detached)
            await reslice.release(nvml)
        # Read again, because the handover may have ended during the wait.
        if handover := self._handover:
            hardware = Hardware(cards=tuple(map(Card, self._scanner.cards()))).failed(handover)
        elif detached:
            hardware = await self._scan_during_reset(detached)
        else:
            hardware = await self._scanner.scan(self._hung)
        if hardware.driver and (problem := await self._make_nodes(hardware, hardware.driver.root)):
            hardware = hardware.failed(problem)
        for card in hardware.cards:
            self._note_if_hung(card.pci.address, card.problem)
        hardware = await self._sample_health(hardware)
        await self._read_links([card.pci.address for card in hardware.cards if not card.problem])
        self.known_cards = merge_known_cards(hardware.cards, self.known_cards)
        return Scan(
            hardware=replace(hardware, cards=tuple(self.known_cards.values())),
            number=self.scan.number + 1 if self.scan else 1,
            driver_files=self._scanner.files,
            links=self._links,
            health_samples=dict(self._samples),
            detached=detached,
        )

    async def _scan_during_reset(self, resetting: frozenset[str]) -> Hardware:
        """Asks NVML about no card. The checkpoint's cards may be outdated, so they are not used."""
        avoid = {card.address: problems.AWAITING_RESET for card in self._scanner.cards()}
        hardware = await self._scanner.scan(avoid | dict.fromkeys(resetting, problems.RESETTING))
        last = self._before_reset
        cards = (
            last.get(card.pci.address, card) if card.problem == problems.AWAITING_RESET else card
            for card in hardware.cards
        )
        return replace(hardware, cards=tuple(cards))

    async def _make_nodes(self, hardware: Hardware, driver_root: str) -> Problem | None:
        """Loads nvidia-uvm and creates the device nodes. Returns the problem, if that fails."""
        root = self._scanner.root
        if problem := await devices.load_uvm(root, driver_root):
            return problem
        try:
            nodes = devices.wanted_nodes(root, [card.gpu for card in hardware.cards if card.gpu])
            # The node's /dev is for pods, and the agent's own is for the CUDA check.
            for dev in (root / "/dev", Path("/dev")):
                devices.make_nodes(root, dev, nodes)
        except (OSError, GpuyardError) as error:
            return problems.not_prepared(error)
        return None

    async def _read_links(self, addresses: list[str]) -> None:
        known = self._linked_addresses.issuperset(addresses)
        if len(addresses) < 2 or known or self._scanner.nvml.detached:
            return
        self._linked_addresses = set(addresses)
        try:
            self._links = tuple(await self._scanner.nvml.links(addresses))
        except NvmlError as error:
            log.warning("Cannot read the GPU topology (%s). Pods get GPUs without it.", error)

    async def _poll_health(self, scan: Scan, seconds: float) -> None:
        """Polls the cards' health for `seconds`, or until there is a reason for a full scan."""
        deadline = self._clock.monotonic() + seconds
        while (left := deadline - self._clock.monotonic()) > 0:
            if await self.rescan.wait(min(left, _HEALTH_POLL_SECONDS)):
                return
            if scan.hardware.driver and self._scanner.driver_changed():
                return
            async with self._lock:
                if await self._sample_health(scan.hardware) != scan.hardware:
                    return
            if self._samples != scan.health_samples:
                scan = self.scan = replace(scan, health_samples=dict(self._samples))
                self._on_change()

    async def _sample_health(self, hardware: Hardware) -> Hardware:
        """Samples the healthy cards. Returns `hardware` with a problem on each one that fails."""
        nvml, failed = self._scanner.nvml, {}
        if nvml.detached:
            return hardware
        healthy = {c.pci.address: c.gpu.uuid for c in hardware.cards if c.gpu and not c.problem}
        for address, uuid in healthy.items():
            try:
                self._samples[address] = await telemetry.read_health(nvml, address)
            except NvmlError as error:
                failed[uuid] = card_problem(address, error)
                self._note_if_hung(address, failed[uuid])
        await telemetry.listen(nvml, (at for at, uuid in healthy.items() if uuid not in failed))
        return hardware.with_problems(failed)

    def _note_if_hung(self, address: str, problem: Problem | None) -> None:
        if problem and problem.reason == problems.HUNG and address not in self._hung:
            self._hung[address] = problem
            self._hung_card_polls.create_task(self._wait_until_card_answers(address))

    async def _wait_until_card_answers(self, address: str) -> None:
        """Polls a hung card from an NVML child of its own, so that no other card waits for it."""
        while not self._handover:
            await asyncio.sleep(_HUNG_CARD_POLL_SECONDS)
            if self._detached:
                continue  # The child would open the card that is being reset too.
            nvml = Nvml(self._scanner.nvml.environment)
            try:
                await nvml.ping(address)
                break
            except NvmlTimeout:
                await nvml.wait_closed()
            except NvmlError:
                break  # An error is an answer too. The next scan will say what it means.
            finally:
                nvml.close()
        del self._hung[address]
        self.rescan()


def merge_known_cards(scanned: tuple[Card, ...], known: Mapping[str, Card]) -> dict[str, Card]:
    """Returns `scanned` by PCI address, plus the identities and lost cards in `known`."""
    answering = {card.gpu.uuid for card in scanned if card.gpu}
    known = {at: card for at, card in known.items() if card.gpu and card.gpu.uuid not in answering}
    cards = {at: replace(card, problem=problems.lost(at)) for at, card in known.items()}
    for card in scanned:
        before = known.get(card.pci.address)
        same = before and before.pci.device == card.pci.device
        if before and same and not card.gpu and not card.pci.passed_through:
            card = replace(card, gpu=before.gpu)
        cards[card.pci.address] = card
    cards = dict(sorted(cards.items()))
    gpus = {at: card.gpu for at, card in cards.items() if card.gpu}
    if any(gpu.uuid not in answering for gpu in gpus.values()):
        # NVML renumbers the remaining cards, and a policy's indices would then name other GPUs.
        for index, (at, gpu) in enumerate(gpus.items()):
            cards[at] = replace(cards[at], gpu=replace(gpu, index=index))
    return cards
