"""Writes the Node's labels, the GpuNode's status and Events to the API server."""

import asyncio
import logging
from collections import deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from gpuyard.agent.observe.informers import NodeInformers
from gpuyard.agent.status.events import NodeEvent, events_for_transition
from gpuyard.api import names
from gpuyard.api.gpunode import GpuNodeStatus
from gpuyard.api.meta import timestamp, with_transition_times
from gpuyard.host import features
from gpuyard.kube import kinds
from gpuyard.kube.errors import KubeError
from gpuyard.kube.events import Recorder
from gpuyard.kube.objects import Meta, Node, Reference
from gpuyard.runtime.backoff import Backoff
from gpuyard.runtime.clock import Clock
from gpuyard.runtime.trigger import Trigger

log = logging.getLogger(__name__)

_NFD_ANNOTATION = "nfd.node.kubernetes.io/feature-labels"
_BACKOFF = Backoff(0.5, 10.0)
# Validation changes the status several times within a moment; those changes go out as one.
_SPACING_SECONDS = 0.03
_MAX_QUEUED_EVENTS = 1000
# An Event can be refused for good, as in a namespace that is being deleted.
_MAX_EVENT_ATTEMPTS = 10


class _Post(NamedTuple):
    """An Event for one object."""

    kind: kinds.Kind
    subject: Meta
    event: NodeEvent


class StatusWriter:
    """Writes the latest desired labels and status, with retries.

    It has a task of its own, so that a slow or unreachable API server never holds up kubelet.
    """

    def __init__(self, cluster: NodeInformers, clock: Clock) -> None:
        self.wake = Trigger()
        self._cluster = cluster
        self._client = cluster.client
        self._name = cluster.name
        self._clock = clock
        self._recorder = Recorder(cluster.client, names.AGENT, clock)
        self._desired: tuple[Mapping[str, str] | None, GpuNodeStatus | None] | None = None
        self._applied_labels: Mapping[str, str] | None = None
        self._announced_status: GpuNodeStatus | None = None
        # The UID of the subject and the Event, for each lasting condition that was announced.
        self._lasting: set[tuple[str, NodeEvent]] = set()
        # Each Event to post, with the number of attempts so far.
        self._queue: deque[tuple[_Post, int]] = deque(maxlen=_MAX_QUEUED_EVENTS)

    def set_desired(
        self,
        labels: Mapping[str, str] | None,
        status: GpuNodeStatus | None,
        events: Iterable[NodeEvent] | None = None,
    ) -> None:
        """Sets what to write. The fields of the same names in `Desired` describe the arguments.

        Each of `events` goes to its pods, or to the Node if it names none.
        """
        self._desired = labels, status
        if events is not None:
            posts = (post for event in events for post in self._posts(event, not event.pods))
            lasting = {(post.subject.uid, post.event): post for post in posts}
            self._queue.extend((p, 0) for key, p in lasting.items() if key not in self._lasting)
            self._lasting = set(lasting)
        self.wake()

    async def run(self) -> None:
        delay = None
        while True:
            await self.wake.wait(delay)
            if not (self._desired and self._cluster.synced and (node := self._cluster.node)):
                continue
            labels, status = self._desired
            try:
                # The GpuNode goes first, because the no-GPU label ends the agent's pod.
                await self._write_status(node, status)
                if labels is not None:
                    await self._write_labels(node, labels)
                written = True
            except KubeError as error:
                log.warning("%s Trying again.", error.message)
                written = False
            await self._post_events()
            delay = None if written and not self._queue else _BACKOFF.after(delay)
            await asyncio.sleep(_SPACING_SECONDS)

    async def _write_labels(self, node: Node, labels: Mapping[str, str]) -> None:
        """Uses server-side apply, so the server removes the agent's old labels and no others."""
        labels = without_nfd_labels(labels, node)
        if labels != self._applied_labels or labels.items() - node.metadata.labels.items():
            metadata = {"name": self._name, "labels": labels}
            await self._client.apply({"apiVersion": "v1", "kind": "Node", "metadata": metadata})
            self._applied_labels = labels

    async def _write_status(self, node: Node, status: GpuNodeStatus | None) -> None:
        current = self._cluster.gpu_node
        if status is None:
            if current:
                await self._client.delete(kinds.GPU_NODE, self._name)
            return
        owner = Reference("v1", "Node", self._name, node.metadata.uid)
        head = {"apiVersion": names.API_VERSION, "kind": kinds.GPU_NODE.kind}
        if not current or owner not in current.metadata.owner_references:
            metadata = {"name": self._name, "ownerReferences": [owner]}
            await self._client.apply({**head, "metadata": metadata})
        old = current.status if current else GpuNodeStatus()
        # The controller has conditions of its own in the same list.
        ours = {each.type for each in status.conditions}
        old = replace(old, conditions=tuple(c for c in old.conditions if c.type in ours))
        now = timestamp(self._clock.time())
        generation = current.metadata.generation if current else 1
        new = replace(
            status,
            conditions=with_transition_times(status.conditions, old.conditions, now, generation),
        )
        if _with_sorted_conditions(new) != _with_sorted_conditions(old):
            manifest = {**head, "metadata": {"name": self._name}, "status": new}
            await self._client.apply(manifest, subresource="status")
        for event in events_for_transition(self._announced_status or old, new):
            self._queue.extend((post, 0) for post in self._posts(event, to_node=True))
        self._announced_status = new

    def _posts(self, event: NodeEvent, to_node: bool) -> list[_Post]:
        node = self._cluster.node if to_node else None
        pods = filter(None, map(self._cluster.pods.get, event.pods))
        on_node = [_Post(kinds.NODE, node.metadata, event)] if node else []
        return [*on_node, *(_Post(kinds.POD, pod.metadata, event) for pod in pods)]

    async def _post_events(self) -> None:
        """Posts the queued Events. The first one that fails is queued again, and ends the round."""
        while self._queue:
            post, attempts = self._queue.popleft()
            kind, subject, event = post
            # A retry is the same Event, which the Recorder then does not log again.
            if not await self._recorder.record(
                kind,
                subject,
                event.reason,
                event.message,
                warning=event.warning,
                deduplicate=attempts > 0,
            ):
                if attempts + 1 < _MAX_EVENT_ATTEMPTS:
                    self._queue.append((post, attempts + 1))
                return


def _with_sorted_conditions(status: GpuNodeStatus) -> GpuNodeStatus:
    return replace(status, conditions=tuple(sorted(status.conditions, key=lambda each: each.type)))


def without_nfd_labels(labels: Mapping[str, str], node: Node) -> dict[str, str]:
    """Returns `labels` without the feature labels, if Node Feature Discovery runs on the node.

    A label that the agent wrote before NFD came, and that NFD lists as its own, is kept. NFD saw
    no need to write that label again, so it would be missing until NFD's next resync.
    """
    listed = node.metadata.annotations.get(_NFD_ANNOTATION)
    if listed is None:
        return dict(labels)
    theirs = {features.PREFIX + key for key in listed.split(",")}
    return {
        key: value
        for key, value in labels.items()
        if not key.startswith(features.PREFIX)
        or (key in theirs and node.metadata.labels.get(key) == value)
    }
