"""Reads the cards in the background, so that a scrape only writes out what is already known."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Callable

from gpuyard.agent.metrics.devices import devices, pod_uid
from gpuyard.agent.metrics.series import Holding, Series, holding
from gpuyard.agent.metrics.view import Sample, View
from gpuyard.host.nvml.client import Nvml, NvmlClosed, NvmlError
from gpuyard.host.root import Root
from gpuyard.model import problems
from gpuyard.model.hardware import Gpu
from gpuyard.model.readings import Reading

log = logging.getLogger(__name__)

# Seconds between readings: for someone who is watching, for a Prometheus, and for nobody.
_WATCHED, _SCRAPED, _UNREAD = 2, 10, 60
_WATCHERS_GAP_SECONDS = 8
_SCRAPERS_GAP_SECONDS = 300
# A card that hangs holds up every other call, so leave the agent time to find it.
_RETRY_SECONDS = 15
_STALE_SECONDS = 90
_FRESH_XID_SECONDS = 300


class Metrics:
    def __init__(
        self,
        nvml: Nvml,
        root: Root,
        node_name: str,
        view: Callable[[], View],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._nvml, self._root, self._node_name = nvml, root, node_name
        self._view, self._clock = view, clock
        self._scrapes = (-math.inf, -math.inf)
        # These three are by the card's UUID.
        self._samples: dict[str, Sample] = {}
        self._failed_at: dict[str, float] = {}
        self._xids: dict[str, tuple[int, float]] = {}
        self._idle_since: dict[Holding, float] = {}

    async def run(self) -> None:
        while True:
            await self.refresh()
            await asyncio.sleep(_WATCHED)

    async def refresh(self) -> None:
        """Read the cards that are due."""
        view = self._view()
        self._note_xids(view)
        self._samples = self._current(view)
        due = [address for address, gpu in _readable(view).items() if self._is_due(gpu.uuid)]
        for address in due:
            # Much can change while another card is read.
            if gpu := _readable(self._view()).get(address):
                await self._read(address, gpu)
        if due:
            self._note_idle(self._view())

    def render(self, authorized: bool) -> bytes:
        """The page for a scrape, in Prometheus' text format. It names pods only if `authorized`."""
        view, now = self._view(), self._clock()
        self._scrapes = self._scrapes[1], now
        self._note_xids(view)
        fresh = {uuid for uuid, (_, at) in self._xids.items() if now - at < _FRESH_XID_SECONDS}
        samples = self._current(view)
        idle = {key: since for key, since in self._idle_since.items() if key[0] in samples}
        return Series(self._node_name, view, samples, idle, fresh, authorized).render()

    def _is_due(self, uuid: str) -> bool:
        now = self._clock()
        if now - self._failed_at.get(uuid, -math.inf) < _RETRY_SECONDS:
            return False
        sample = self._samples.get(uuid)
        if sample is None or sample.first:
            return True
        earlier, last = self._scrapes
        period = _SCRAPED if now - last < _SCRAPERS_GAP_SECONDS else _UNREAD
        if max(now - last, last - earlier) < _WATCHERS_GAP_SECONDS:
            period = _WATCHED
        return now - sample.monotonic_time >= period

    async def _read(self, address: str, gpu: Gpu) -> None:
        try:
            # Only the agent starts a child: it may have ended one in order to let go of the driver.
            reading = await self._nvml.call(Reading, "samples.read", address, start=False)
        except NvmlClosed:
            return
        except NvmlError as error:
            log.debug("No metrics from GPU %s: %s", address, error)
            self._samples.pop(gpu.uuid, None)
            self._failed_at[gpu.uuid] = self._clock()
            return
        owners = {each.pid: pod_uid(self._root, each.pid) for each in reading.processes or ()}
        first = gpu.uuid not in self._samples
        self._samples[gpu.uuid] = Sample(gpu, reading, owners, time.time(), self._clock(), first)

    def _current(self, view: View) -> dict[str, Sample]:
        """The samples that still describe their cards."""
        oldest = self._clock() - _STALE_SECONDS
        return {
            gpu.uuid: sample
            for gpu in _readable(view).values()
            if (sample := self._samples.get(gpu.uuid))
            and sample.gpu == gpu
            and sample.monotonic_time > oldest
        }

    def _note_idle(self, view: View) -> None:
        if view.holders is None:
            return
        self._idle_since = {
            (key := holding(sample.gpu, device, pod)): self._idle_since.get(key, sample.unix_time)
            for sample in self._samples.values()
            for device in devices(sample.gpu, sample, view)
            for pod in device.idle_pods
        }

    def _note_xids(self, view: View) -> None:
        totals: Counter[str] = Counter()
        for (uuid, _), count in view.xids.items():
            totals[uuid] += count
        for uuid, total in totals.items():
            if uuid not in self._xids or self._xids[uuid][0] != total:
                self._xids[uuid] = total, self._clock()


def _readable(view: View) -> dict[str, Gpu]:
    """By address."""
    if not (view.hardware and view.hardware.driver):
        return {}
    return {
        card.pci.address: card.gpu
        for card in view.hardware.cards
        if card.gpu and not (card.problem and card.problem.reason == problems.HUNG)
    }
