"""Pods that take devices through the scheduler, so that an agent can withdraw them with no race."""

import re
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import filterfalse, islice

from gpuyard.api import names
from gpuyard.api.gpunode import Withdrawal
from gpuyard.controller.state.index import Index
from gpuyard.controller.state.informers import Informers
from gpuyard.kube import kinds, placeholder
from gpuyard.kube.errors import ApiError, Conflict
from gpuyard.kube.objects import NVIDIA_PREFIX, GpuNode, Pod
from gpuyard.runtime.rate_limit import TokenBucket
from gpuyard.runtime.workqueue import WorkQueue, back_off

_WORD = re.compile(r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?", re.ASCII)
# An agent asks for one placeholder for each resource that loses devices. These limits keep a broken
# or compromised node from filling the cluster with pods. A withdrawal over them waits for its turn.
MOST_PER_NODE = 16
_BURST, _PER_SECOND = 64, 2
_MOST_EVENTS = 3


@dataclass
class _Tries:
    count: int = 0
    next_at: float = 0


class PlaceholderController:
    """Keeps one pod for each of a GpuNode's withdrawals, up to the limit, and no others."""

    def __init__(self, cluster: Informers) -> None:
        self._cluster = cluster
        self._loop = WorkQueue("placeholders", self._reconcile, workers=16)
        self._by_node = Index()
        self._tries: dict[str, dict[str, _Tries]] = {}
        self._creations: dict[str, TokenBucket] = {}
        cluster.subscribe(kinds.POD, self._pod_changed)
        cluster.subscribe_by_node(self._loop.add, kinds.NODE, kinds.GPU_NODE)

    async def run(self) -> None:
        await self._loop.run()

    def _pod_changed(self, key: str) -> None:
        if key.startswith(f"{names.NAMESPACE}/"):
            pod = self._cluster.pods.get(key)
            for node in self._by_node.put(key, _node_of(pod) if pod else ""):
                self._loop.add(node)

    async def _reconcile(self, node: str) -> float | None:
        gpu_node = self._cluster.gpu_nodes.get(node)
        if not self._cluster.nodes.get(node):
            # The limit ends only with the Node, since an agent can delete its own GpuNode.
            self._creations.pop(node, None)
            gpu_node = None
        asked = gpu_node.status.withdrawals if gpu_node else ()
        wanted = {
            _name(node, each): each for each in islice(filter(_is_sound, asked), MOST_PER_NODE)
        }
        pods = filter(None, map(self._cluster.pods.get, self._by_node.members(node)))
        found = {pod.metadata.name: pod for pod in pods}
        for name in found.keys() - wanted.keys():
            await placeholder.delete(self._cluster.client, found[name])
        earlier = self._tries.pop(node, {})
        if not (gpu_node and asked):
            return None
        tries = self._tries[node] = {name: earlier.get(name, _Tries()) for name in wanted}
        lacking = [name for name in wanted if name not in found or found[name].finished]
        creations = self._creations.setdefault(
            node, TokenBucket(burst=_BURST, per_second=_PER_SECOND)
        )
        for name in lacking:
            if (now := time.monotonic()) < tries[name].next_at:
                continue
            if wait := creations.take(now):
                tries[name].next_at = now + wait
                continue
            await self._replace(gpu_node, wanted[name], found.get(name))
            tries[name].count += 1
            tries[name].next_at = time.monotonic() + back_off(tries[name].count)
        for each in islice(filterfalse(_is_sound, asked), _MOST_EVENTS):
            message = (
                f"The withdrawal {each.id!r} of {each.count} {each.resource!r} is ignored. It "
                f"needs a label value as ID, a count from 1, and a resource under {NVIDIA_PREFIX}."
            )
            await self._cluster.record(gpu_node, "BadWithdrawal", message, warning=True)
        return min((tries[name].next_at - time.monotonic() for name in lacking), default=None)

    async def _replace(self, gpu_node: GpuNode, withdrawal: Withdrawal, old: Pod | None) -> None:
        cluster, name = self._cluster, _name(gpu_node.metadata.name, withdrawal)
        if old:
            await placeholder.delete(cluster.client, old)
        limits, everything = {withdrawal.resource: str(withdrawal.count)}, [{"operator": "Exists"}]
        manifest = placeholder.manifest(
            gpu_node, name, withdrawal.id, limits, everything, cluster.image, cluster.pull_secrets
        )
        try:
            with suppress(Conflict):
                await cluster.client.create(manifest)
        except ApiError as error:
            message = f"{withdrawal.resource} cannot be withdrawn with no placeholder. {error}"
            await cluster.record(gpu_node, "PlaceholderRefused", message, warning=True)
            raise


def _is_sound(withdrawal: Withdrawal) -> bool:
    """An agent may take up its own node's GPUs this way, and nothing else."""
    return bool(
        withdrawal.resource.startswith(NVIDIA_PREFIX)
        and _WORD.fullmatch(withdrawal.resource.removeprefix(NVIDIA_PREFIX))
        and _WORD.fullmatch(withdrawal.id)
        and withdrawal.count > 0
    )


def _name(node: str, withdrawal: Withdrawal) -> str:
    return placeholder.name_for(node, withdrawal.id, withdrawal.resource, withdrawal.count)


def _node_of(pod: Pod) -> str:
    """The node that a placeholder is for, even before it is bound. Empty for other pods."""
    if not pod.is_placeholder:
        return ""
    owners = pod.metadata.owner_references
    return next((each.name for each in owners if each.kind == kinds.GPU_NODE.kind), "")
