"""The queue of pending GPU pods, with each pod's nomination and Events."""

from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpuyard.controller.state.informers import Informers
from gpuyard.controller.state.nominations import Nomination
from gpuyard.kube import kinds
from gpuyard.runtime.workqueue import WorkQueue
from gpuyard.snapshot.cluster import PendingPod
from gpuyard.snapshot.pods import is_pending_gpu_pod, pod_info


@dataclass(slots=True)
class _Entry:
    pending: PendingPod
    nomination: Nomination = field(default_factory=Nomination)
    # The reason and topic of each Event that the pod has had, so that a long wait adds no more.
    recorded: set[tuple[str, str]] = field(default_factory=set)


class PendingPods:
    """The pods that request GPUs and have no node, by `namespace/name`."""

    def __init__(self, informers: Informers) -> None:
        self._informers = informers
        self._entries: dict[str, _Entry] = {}
        self._subscribers: list[Callable[[str], None]] = []
        self._unsent: dict[str, list[tuple[str, str, bool]]] = {}
        self._events = WorkQueue("slice-events", self._send_events)
        informers.subscribe(kinds.POD, self._pod_changed)

    def __len__(self) -> int:
        return len(self._entries)

    async def run(self) -> None:
        """Sends Events until cancelled."""
        await self._events.run()

    def subscribe(self, callback: Callable[[str], None]) -> None:
        """Calls back with the key of each pending pod, then of each that comes, changes or goes."""
        self._subscribers.append(callback)
        for key in self._entries:
            callback(key)

    def all(self) -> dict[str, PendingPod]:
        """The pending pods, with the present state of their nominations."""
        now, found = self._informers.clock.time(), {}
        for key, entry in self._entries.items():
            pending, nomination = entry.pending, entry.nomination
            if nomination.failures:
                info = replace(pending.info, rejected_nodes=nomination.rejected_nodes(now))
                pending = PendingPod(pending.pod, info, nomination.backing_off(now))
            found[key] = pending
        return found

    def nomination(self, pending: PendingPod) -> Nomination | None:
        """The nomination of a pod from a snapshot, or None if that pod is no longer pending."""
        entry = self._entries.get(pending.info.key)
        same = entry and entry.pending.pod.metadata.uid == pending.pod.metadata.uid
        return entry.nomination if entry and same else None

    def record(
        self, key: str, reason: str, message: str, *, warning: bool = False, about: str = ""
    ) -> None:
        """Adds an Event to a pending pod, once for each `reason` and `about`."""
        if (entry := self._entries.get(key)) and (reason, about) not in entry.recorded:
            entry.recorded.add((reason, about))
            self._unsent.setdefault(key, []).append((reason, message, warning))
            self._events.add(key)

    def allow_repeat(self, key: str, reason: str) -> None:
        """Lets `record` add one more Event with this reason to the pod."""
        if entry := self._entries.get(key):
            entry.recorded.discard((reason, ""))

    def _pod_changed(self, key: str) -> None:
        pod, old = self._informers.pods.get(key), self._entries.pop(key, None)
        if pod and is_pending_gpu_pod(pod):
            pending = PendingPod(pod, pod_info(pod))
            if old and old.pending.pod.metadata.uid == pod.metadata.uid:
                self._entries[key] = _Entry(pending, old.nomination, old.recorded)
            else:
                self._entries[key] = _Entry(pending)
        if old or key in self._entries:
            for callback in self._subscribers:
                callback(key)

    async def _send_events(self, key: str) -> None:
        for reason, message, warning in self._unsent.pop(key, ()):
            if pod := self._informers.pods.get(key):
                await self._informers.record(pod, reason, message, warning=warning)
