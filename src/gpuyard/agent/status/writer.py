"""Writes the node's labels, its GpuNode and its Events.

It has a loop of its own, so that an API server that is slow or away never holds up kubelet.
"""

import asyncio
import logging
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from gpuyard.agent.observe.informers import NodeInformers
from gpuyard.agent.status.events import NodeEvent, events_for_transition
from gpuyard.api import names
from gpuyard.api.gpunode import GpuNodeStatus
from gpuyard.api.meta import stamped, timestamp
from gpuyard.host import features
from gpuyard.kube import events, kinds
from gpuyard.kube.errors import KubeError
from gpuyard.kube.objects import Node, Reference
from gpuyard.runtime.trigger import Trigger

log = logging.getLogger(__name__)

_NFD_ANNOTATION = "nfd.node.kubernetes.io/feature-labels"
_RETRY_SECONDS = (0.25, 10.0)
# Validation changes the status several times within a moment; those changes go out as one.
_SPACING_SECONDS = 0.03


class StatusWriter:
    def __init__(self, cluster: NodeInformers) -> None:
        self.wake = Trigger()
        self._cluster = cluster
        self._client = cluster.client
        self._name = cluster.name
        self._wanted: tuple[Mapping[str, str] | None, GpuNodeStatus | None] | None = None
        self._applied: Mapping[str, str] | None = None
        self._announced: GpuNodeStatus | None = None
        self._pod_events: set[tuple[Reference, NodeEvent]] = set()
        self._pod_events_due: set[tuple[Reference, NodeEvent]] = set()

    def want(self, labels: Mapping[str, str] | None, status: GpuNodeStatus | None) -> None:
        """With no `labels` they stay as they are. With no `status` there should be no GpuNode."""
        self._wanted = labels, status
        self.wake()

    def tell_pods(self, standing: Iterable[NodeEvent]) -> None:
        """Record an Event on its pods, and not on the Node, once for as long as it stands."""
        current = {(pod, item) for item in standing for pod in self._pods(item)}
        self._pod_events_due |= current - self._pod_events
        self._pod_events = current

    async def run(self) -> None:
        first, slowest = _RETRY_SECONDS
        pause = None
        while True:
            await self.wake.wait(pause)
            if not (self._wanted and self._cluster.synced and (node := self._cluster.node)):
                continue
            labels, status = self._wanted
            try:
                # The GpuNode goes first: the no-GPU label is the end of this pod.
                await self._write_status(node, status)
                if labels is not None:
                    await self._write_labels(node, labels)
                while self._pod_events_due:
                    await self._record(*self._pod_events_due.pop())
                pause = None
            except KubeError as error:
                log.warning("%s Trying again.", error.message)
                pause = min(2 * (pause or first), slowest)
            await asyncio.sleep(_SPACING_SECONDS)

    async def _write_labels(self, node: Node, labels: Mapping[str, str]) -> None:
        """Applied server-side, so the server removes what we drop, and only what we wrote."""
        labels = beside_nfd(labels, node)
        if labels != self._applied or labels.items() - node.metadata.labels.items():
            metadata = {"name": self._name, "labels": labels}
            await self._client.apply({"apiVersion": "v1", "kind": "Node", "metadata": metadata})
            self._applied = labels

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
        # The controller has conditions of its own there.
        ours = {each.type for each in status.conditions}
        old = replace(old, conditions=tuple(c for c in old.conditions if c.type in ours))
        now = timestamp()
        generation = current.metadata.generation if current else 1
        new = replace(
            status, conditions=stamped(status.conditions, old.conditions, now, generation)
        )
        if _unordered(new) != _unordered(old):
            manifest = {**head, "metadata": {"name": self._name}, "status": new}
            await self._client.apply(manifest, subresource="status")
        for item in events_for_transition(self._announced or old, new):
            await self._announce(item, owner)
        self._announced = new

    async def _announce(self, item: NodeEvent, node: Reference) -> None:
        log.log(
            logging.WARNING if item.warning else logging.INFO, "%s: %s", item.reason, item.message
        )
        for subject in (node, *self._pods(item)):
            await self._record(subject, item)

    def _pods(self, item: NodeEvent) -> list[Reference]:
        pods = (pod.metadata for key in item.pods if (pod := self._cluster.pods.get(key)))
        return [Reference("v1", "Pod", each.name, each.uid, each.namespace) for each in pods]

    async def _record(self, subject: Reference, item: NodeEvent) -> None:
        await events.record(
            self._client,
            subject,
            item.reason,
            item.message,
            warning=item.warning,
            source=names.AGENT,
        )


def _unordered(status: GpuNodeStatus) -> GpuNodeStatus:
    return replace(status, conditions=tuple(sorted(status.conditions, key=lambda each: each.type)))


def beside_nfd(labels: Mapping[str, str], node: Node) -> dict[str, str]:
    """Where Node Feature Discovery runs, its labels are its own.

    Those that we wrote before it came, and that it lists, are not dropped: it saw no need to write
    them again, so they would be gone until its next resync.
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
