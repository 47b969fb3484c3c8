"""Which pods hold which devices. Rebuilt from kubelet each time, so it cannot drift."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Set
from pathlib import Path

from gpuyard.agent.deviceplugin.advertised import DeviceUsage
from gpuyard.agent.observe.informers import NodeInformers
from gpuyard.api import names
from gpuyard.kubelet import checkpoint
from gpuyard.kubelet.resources import PodResources
from gpuyard.kubelet.rpc import KubeletError
from gpuyard.model.allocations import DeviceAllocation
from gpuyard.model.resources import is_gpu
from gpuyard.runtime.trigger import Trigger

_RESYNC_SECONDS = 60.0
# While kubelet and the API server disagree, at first and at most.
_RETRY_SECONDS = (0.03, 2.0)
# Kubelet's writes of its checkpoint can overtake each other, so none is caused as pods arrive.
_QUIET_SECONDS = 0.2


class AllocationTracker:
    """`holders` is None while kubelet does not answer, and `trouble` then says why."""

    def __init__(
        self,
        cluster: NodeInformers,
        kubelet: PodResources,
        plugins: Path,
        on_change: Callable[[], None],
    ) -> None:
        self.holders: list[DeviceAllocation] | None = None
        self.trouble = ""
        self.wake = Trigger()
        # Has kubelet write its checkpoint anew.
        self.rewrite_checkpoint: Callable[[], None] = lambda: None
        self._cluster = cluster
        self._kubelet = kubelet
        self._plugins = plugins
        self._on_change = on_change

    def workloads(self) -> list[DeviceAllocation]:
        """The holders other than placeholders."""
        return [each for each in self.holders or () if not each.is_placeholder]

    def idle(self) -> bool:
        """Whether it is certain that no workload holds a device, or is about to."""
        asking = (pod for pod in self._cluster.live_pods() if pod.asks_for_gpus)
        arriving = any(not pod.is_placeholder for pod in asking)
        return (
            self._cluster.synced and self.holders is not None and not (arriving or self.workloads())
        )

    def demand(self) -> DeviceUsage | None:
        if self.holders is None:
            return None
        requested: Counter[str] = Counter()
        workloads, placeholders = set(), {}
        for pod in self._cluster.live_pods():
            if pod.is_placeholder:
                placeholders[pod.metadata.labels[names.PLACEHOLDER_LABEL]] = pod.key
            else:
                workloads.add(pod.key)
                requested.update(pod.requests())
        return DeviceUsage(
            holders=self.holders,
            requested=requested,
            workloads=workloads,
            placeholders=placeholders,
        )

    async def taken(self, resource: str, ids: Set[str]) -> dict[str, str | None]:
        """Those of `ids` that a pod may hold right now, each with that pod if kubelet names it.

        Kubelet writes its checkpoint before it admits the next pod, so what is not there is free.
        """
        entries = checkpoint.read(self._plugins) if ids else ()
        recorded = {id for e in entries if e.resource == resource for id in e.ids if id in ids}
        if not recorded:
            return {}
        try:
            listed = await self._kubelet.holders()
        except KubeletError:
            return dict.fromkeys(recorded)
        return {
            holder.id: holder.pod if holder in listed else None
            for holder in (*self._unlisted(listed), *listed)
            if holder.resource == resource and holder.id in recorded
        }

    def checkpoint_has_ended_pods(self) -> bool:
        """Whether a kubelet that started now would take some free devices to be in use."""
        live = {pod.metadata.uid for pod in self._cluster.live_pods()}
        entries = checkpoint.read(self._plugins)
        return any(is_gpu(each.resource) and each.pod_uid not in live for each in entries)

    async def kubelet_has_pods(self) -> bool:
        """Whether kubelet has had its pods from the API server since it started."""
        try:
            await self._kubelet.holders()
        except KubeletError:
            return False
        return True

    async def run(self) -> None:
        first, slowest = _RETRY_SECONDS
        pause, rewritten = first, set[tuple[str, str]]()
        while True:
            await self._refresh()
            outdated = self._outdated()
            rewritten &= outdated
            due = bool(outdated - rewritten)
            # Kubelet limits the rate of calls, and a busy node's pods change all the time.
            await asyncio.sleep(first)
            woken = await self.wake.wait(pause if due or self._lagging() else _RESYNC_SECONDS)
            if due and not woken and pause >= _QUIET_SECONDS:
                self.rewrite_checkpoint()
                rewritten = outdated
            pause = first if woken else min(2 * pause, slowest)

    async def _refresh(self) -> None:
        try:
            listed = await self._kubelet.holders()
        except KubeletError as error:
            holders, self.trouble = None, str(error)
        else:
            found = {*listed, *self._unlisted(listed)}
            holders = sorted(each for each in found if is_gpu(each.resource))
        if holders != self.holders:
            self.holders = holders
            self._on_change()

    def _unlisted(self, listed: list[DeviceAllocation]) -> Iterator[DeviceAllocation]:
        """What only kubelet's checkpoint has.

        The list leaves out init containers, whose devices are their pod's until it ends, and the
        pods that a restarted kubelet has not taken up again yet.
        """
        pods = {pod.metadata.uid: pod for pod in self._cluster.live_pods() if pod.asks_for_gpus}
        known = {(holder.pod, holder.id) for holder in listed}
        for entry in checkpoint.read(self._plugins) if pods else ():
            if pod := pods.get(entry.pod_uid):
                for id in entry.ids:
                    if (pod.key, id) not in known:
                        yield DeviceAllocation(
                            pod=pod.key, container=entry.container, resource=entry.resource, id=id
                        )

    def _outdated(self) -> set[tuple[str, str]]:
        """The resources and IDs of the devices that kubelet's checkpoint is wrong about.

        Kubelet frees an ended pod's devices in memory only. After a restart it would take them to
        be in use, and refuse a pod that was bound meanwhile.
        """
        if self.holders is None:
            return set()
        entries = [each for each in checkpoint.read(self._plugins) if is_gpu(each.resource)]
        recorded = {(entry.resource, id) for entry in entries for id in entry.ids}
        return recorded ^ {(holder.resource, holder.id) for holder in self.holders}

    def _lagging(self) -> bool:
        if self.holders is None:
            return True
        asking = {pod.key for pod in self._cluster.live_pods() if pod.asks_for_gpus}
        return asking != {holder.pod for holder in self.holders}
