"""Finds out whether the scheduler has seen a node's leaving taint, by sending a pod there.

After an outage of the API server, the scheduler's watch of nodes can be a minute behind its watch
of pods. It then binds pods to a node that is tainted, or already deleted, and they are lost.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

from gpuyard.api import names
from gpuyard.controller.state.informers import Informers
from gpuyard.kube import kinds, placeholder
from gpuyard.kube.errors import Conflict, Forbidden, Invalid
from gpuyard.kube.objects import Node
from gpuyard.runtime.workqueue import back_off

_PURPOSE = "leaving"


@dataclass
class _Probe:
    # Only our own pod's answer counts. An older one may date from before the taint.
    uid: str = ""
    tries: int = 0
    next_at: float = 0
    refused_at: float | None = None


class SchedulerBarrier:
    """`wake` is given the name of each node whose probe has changed."""

    def __init__(self, cluster: Informers, wake: Callable[[str], None]) -> None:
        self._cluster = cluster
        self._wake = wake
        self._probes: dict[str, _Probe] = {}
        cluster.subscribe(kinds.POD, self._pod_changed)

    def _pod_changed(self, key: str) -> None:
        pod = self._cluster.pods.get(key)
        if pod and pod.is_placeholder and pod.metadata.labels[names.PLACEHOLDER_LABEL] == _PURPOSE:
            for owner in pod.metadata.owner_references:
                self._wake(owner.name)

    async def seen_since(self, node: Node) -> float | None:
        """When the scheduler refused a pod this tainted node. If it has not yet, ask again."""
        name = node.metadata.name
        probe, pod = self._probes.setdefault(name, _Probe()), self._cluster.pods.get(_key(name))
        if pod and pod.metadata.uid == probe.uid and not pod.spec.node_name:
            if not any(each.reason == "Unschedulable" for each in pod.status.conditions):
                return None
            probe.refused_at = probe.refused_at or time.time()
        if pod:
            await placeholder.delete(self._cluster.client, pod)
        if not probe.refused_at and time.monotonic() >= probe.next_at:
            await self._send(node, probe)
        return probe.refused_at

    async def end(self, name: str) -> None:
        """Forgets the answer, which holds only as long as the taint does."""
        self._probes.pop(name, None)
        if pod := self._cluster.pods.get(_key(name)):
            await placeholder.delete(self._cluster.client, pod)

    async def _send(self, node: Node, probe: _Probe) -> None:
        others = {taint.key for taint in node.spec.taints} - {names.LEAVING_TAINT}
        tolerations = [{"key": key, "operator": "Exists"} for key in sorted(others)]
        name = placeholder.name_for(node.metadata.name, _PURPOSE)
        manifest = placeholder.manifest(
            node, name, _PURPOSE, {}, tolerations, self._cluster.image, self._cluster.pull_secrets
        )
        try:
            probe.uid = (await self._cluster.client.create(manifest))["metadata"]["uid"]
        except Conflict:
            return
        except (Forbidden, Invalid) as error:
            # A quota or an admission rule must not keep a machine running for ever.
            message = f"It is returned without asking the scheduler, for want of a pod. {error}"
            await self._cluster.record(node, "PlaceholderRefused", message, warning=True)
            probe.refused_at = time.time()
        probe.tries += 1
        probe.next_at = time.monotonic() + back_off(probe.tries)


def _key(node: str) -> str:
    return f"{names.NAMESPACE}/{placeholder.name_for(node, _PURPOSE)}"
