"""Pods that take devices through the scheduler, so that an agent can withdraw them with no race."""

import hashlib
import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import filterfalse
from typing import Any

from gpuyard.api import names
from gpuyard.api.gpunode import Withdrawal
from gpuyard.controller.cluster import Cluster
from gpuyard.controller.index import Index
from gpuyard.controller.loop import Loop, back_off
from gpuyard.kube import kinds
from gpuyard.kube.errors import ApiError, Conflict
from gpuyard.kube.objects import NVIDIA_PREFIX, GpuNode, Pod

_DEADLINE_SECONDS = 120
_NOBODY = 65534
_WORD = re.compile(r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?", re.ASCII)
# Neither is to buy a node for it or to evict it. Karpenter buys none for a pod with matchFields.
_AUTOSCALERS_KEEP_OFF = {
    "cluster-autoscaler.kubernetes.io/pod-scale-up-delay": "8760h",
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}


@dataclass
class _Tries:
    count: int = 0
    next_at: float = 0


class Placeholders:
    """Keeps one pod for each of a GpuNode's withdrawals, and no others."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._loop = Loop("placeholders", self._reconcile, workers=16)
        self._by_node = Index()
        self._tries: dict[str, dict[str, _Tries]] = {}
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
        gpu_node = self._cluster.gpu_nodes.get(node) if self._cluster.nodes.get(node) else None
        asked = gpu_node.status.withdrawals if gpu_node else ()
        wanted = {_name(node, each): each for each in asked if _is_sound(each)}
        pods = filter(None, map(self._cluster.pods.get, self._by_node.members(node)))
        found = {pod.metadata.name: pod for pod in pods}
        for name in found.keys() - wanted.keys():
            await self._delete(found[name])
        earlier = self._tries.pop(node, {})
        if not (gpu_node and asked):
            return None
        tries = self._tries[node] = {name: earlier.get(name, _Tries()) for name in wanted}
        lacking = [name for name in wanted if name not in found or found[name].finished]
        for name in lacking:
            if time.monotonic() >= tries[name].next_at:
                await self._replace(gpu_node, wanted[name], found.get(name))
                tries[name].count += 1
                tries[name].next_at = time.monotonic() + back_off(tries[name].count)
        for each in filterfalse(_is_sound, asked):
            message = (
                f"The withdrawal {each.id!r} of {each.count} {each.resource!r} is ignored. It "
                f"needs a label value as ID, a count from 1, and a resource under {NVIDIA_PREFIX}."
            )
            await self._cluster.record(gpu_node, "BadWithdrawal", message, warning=True)
        return min((tries[name].next_at - time.monotonic() for name in lacking), default=None)

    async def _replace(self, gpu_node: GpuNode, withdrawal: Withdrawal, old: Pod | None) -> None:
        if old:
            await self._delete(old)
        cluster = self._cluster
        try:
            with suppress(Conflict):
                await cluster.client.create(
                    _manifest(gpu_node, withdrawal, cluster.image, cluster.pull_secrets)
                )
        except ApiError as error:
            message = f"{withdrawal.resource} cannot be withdrawn with no placeholder. {error}"
            await cluster.record(gpu_node, "PlaceholderRefused", message, warning=True)
            raise

    async def _delete(self, pod: Pod) -> None:
        meta = pod.metadata
        with suppress(Conflict):
            await self._cluster.client.delete(
                kinds.POD, meta.name, namespace=meta.namespace, uid=meta.uid
            )


def _is_sound(withdrawal: Withdrawal) -> bool:
    """An agent may take up its own node's GPUs this way, and nothing else."""
    return bool(
        withdrawal.resource.startswith(NVIDIA_PREFIX)
        and _WORD.fullmatch(withdrawal.resource.removeprefix(NVIDIA_PREFIX))
        and _WORD.fullmatch(withdrawal.id)
        and withdrawal.count > 0
    )


def _name(node: str, withdrawal: Withdrawal) -> str:
    """The same from any replica, so that the API server refuses a second pod."""
    about = f"{node} {withdrawal.id} {withdrawal.resource} {withdrawal.count}"
    return names.PLACEHOLDER_PREFIX + hashlib.sha256(about.encode()).hexdigest()[:16]


def _node_of(pod: Pod) -> str:
    """The node that a placeholder is for, even before it is bound. Empty for other pods."""
    if names.PLACEHOLDER_LABEL not in pod.metadata.labels:
        return ""
    owners = pod.metadata.owner_references
    return next((each.name for each in owners if each.kind == kinds.GPU_NODE.kind), "")


def _manifest(
    gpu_node: GpuNode, withdrawal: Withdrawal, image: str, pull_secrets: Sequence[str]
) -> dict[str, Any]:
    node = gpu_node.metadata.name
    owner = {"apiVersion": names.API_VERSION, "kind": kinds.GPU_NODE.kind, "name": node}
    there = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    container = {
        "name": "placeholder",
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["python3", "-S", "-c", f"import time; time.sleep({_DEADLINE_SECONDS})"],
        "resources": {"limits": {withdrawal.resource: str(withdrawal.count)}},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
            "runAsNonRoot": True,
            # OpenShift admits only the namespace's own range of users, which ours is in.
            "runAsUser": os.getuid() or _NOBODY,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    return {
        "apiVersion": kinds.POD.api_version,
        "kind": kinds.POD.kind,
        "metadata": {
            "name": _name(node, withdrawal),
            "namespace": names.NAMESPACE,
            "labels": {names.PLACEHOLDER_LABEL: withdrawal.id},
            "annotations": _AUTOSCALERS_KEEP_OFF,
            "ownerReferences": [{**owner, "uid": gpu_node.metadata.uid, "controller": True}],
        },
        "spec": {
            "affinity": {
                "nodeAffinity": {
                    "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [there]}
                }
            },
            "tolerations": [{"operator": "Exists"}],
            "priorityClassName": names.PLACEHOLDER_PRIORITY,
            "imagePullSecrets": [{"name": secret} for secret in pull_secrets],
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "restartPolicy": "Never",
            "activeDeadlineSeconds": _DEADLINE_SECONDS,
            "terminationGracePeriodSeconds": 0,
            "containers": [container],
        },
    }
