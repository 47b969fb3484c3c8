"""Writes the node's labels, its GpuNode and its Events.

It has a loop of its own, so that an API server that is slow or away never holds up kubelet.
"""

import asyncio
import logging
import time
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from gpuyard.agent.wake import Wake
from gpuyard.api import names
from gpuyard.api.gpunode import DRIVER_READY, GpuNodeStatus
from gpuyard.api.meta import stamped
from gpuyard.host import features
from gpuyard.kube import events, kinds
from gpuyard.kube.cache import Cache
from gpuyard.kube.client import Client
from gpuyard.kube.errors import KubeError
from gpuyard.kube.objects import GpuNode, Node, Reference

log = logging.getLogger(__name__)

_NFD_ANNOTATION = "nfd.node.kubernetes.io/feature-labels"
_RETRY_SECONDS = (0.25, 10.0)
# Validation changes the status several times within a moment; those changes go out as one.
_SPACING_SECONDS = 0.2


class Publisher:
    def __init__(self, client: Client, name: str, nodes: Cache[Node]) -> None:
        self.wake = Wake()
        self.gpu_nodes = Cache(
            client, kinds.GPU_NODE, GpuNode, fields=f"metadata.name={name}", on_change=self.wake
        )
        self._client = client
        self._name = name
        self._nodes = nodes
        self._wanted: tuple[Mapping[str, str], GpuNodeStatus | None] | None = None
        self._applied: Mapping[str, str] | None = None
        self._announced: GpuNodeStatus | None = None

    def want(self, labels: Mapping[str, str], status: GpuNodeStatus | None) -> None:
        """With no `status`, the node should have no GpuNode."""
        self._wanted = labels, status
        self.wake()

    async def run(self) -> None:
        await self.gpu_nodes.synced.wait()
        first, slowest = _RETRY_SECONDS
        pause = None
        while True:
            await self.wake.wait(pause)
            if not (self._wanted and (node := self._nodes.get(self._name))):
                continue
            labels, status = self._wanted
            try:
                # The GpuNode goes first: the no-GPU label is the end of this pod.
                await self._write_status(node, status)
                await self._write_labels(node, labels)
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
        current = self.gpu_nodes.get(self._name)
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
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        generation = current.metadata.generation if current else 1
        new = replace(
            status, conditions=stamped(status.conditions, old.conditions, now, generation)
        )
        if new != old:
            manifest = {**head, "metadata": {"name": self._name}, "status": new}
            await self._client.apply(manifest, subresource="status")
        for warning, reason, message in news(self._announced or old, new):
            log.log(logging.WARNING if warning else logging.INFO, "%s: %s", reason, message)
            await events.record(
                self._client, owner, reason, message, warning=warning, source=names.AGENT
            )
        self._announced = new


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


def news(old: GpuNodeStatus, new: GpuNodeStatus) -> Iterator[tuple[bool, str, str]]:
    """The Events for a change of status, as (is a warning, reason, message)."""
    was, now = (
        next((each for each in status.conditions if each.type == DRIVER_READY), None)
        for status in (old, new)
    )
    if now and now.status == "False":
        if not was or was.message != now.message:
            yield True, now.reason, now.message
    elif was and was.status == "False":
        yield False, DRIVER_READY, "The driver is ready."
    driver_reasons = {each.reason for each in (was, now) if each}
    before = {gpu.address: gpu for gpu in old.gpus}
    for gpu in new.gpus:
        earlier = before.get(gpu.address)
        if earlier and earlier.reason == gpu.reason:
            continue
        if gpu.state == "Unusable":
            if gpu.reason not in driver_reasons:
                yield True, gpu.reason, gpu.message
        elif earlier and earlier.state == "Unusable" and earlier.reason not in driver_reasons:
            yield False, "GpuBack", f"{gpu.address} is past {earlier.reason}."
