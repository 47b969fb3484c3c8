"""The pod that does nothing. It is sent to one node for what the scheduler then does with it."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from gpuyard.api import names
from gpuyard.controller.state.informers import Informers
from gpuyard.kube import kinds
from gpuyard.kube.errors import Conflict
from gpuyard.kube.objects import GpuNode, Node, Pod

_DEADLINE_SECONDS = 120
_NOBODY = 65534
# Neither is to buy a node for it or to evict it. Karpenter buys none for a pod with matchFields.
_AUTOSCALERS_KEEP_OFF = {
    "cluster-autoscaler.kubernetes.io/pod-scale-up-delay": "8760h",
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}


def name_for(*about: object) -> str:
    """The same from any replica, so that the API server refuses a second pod."""
    digest = hashlib.sha256(" ".join(map(str, about)).encode())
    return names.PLACEHOLDER_PREFIX + digest.hexdigest()[:16]


def manifest(
    cluster: Informers,
    owner: Node | GpuNode,
    name: str,
    purpose: str,
    limits: Mapping[str, str],
    tolerations: Sequence[Mapping[str, str]],
) -> dict[str, Any]:
    """For the node of `owner`, with which it is also deleted."""
    node, kind = owner.metadata.name, kinds.NODE if isinstance(owner, Node) else kinds.GPU_NODE
    reference = {"apiVersion": kind.api_version, "kind": kind.kind, "name": node}
    there = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    container = {
        "name": "placeholder",
        "image": cluster.image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["python3", "-S", "-c", f"import time; time.sleep({_DEADLINE_SECONDS})"],
        "resources": {"limits": limits},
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
            "name": name,
            "namespace": names.NAMESPACE,
            "labels": {names.PLACEHOLDER_LABEL: purpose},
            "annotations": _AUTOSCALERS_KEEP_OFF,
            "ownerReferences": [{**reference, "uid": owner.metadata.uid, "controller": True}],
        },
        "spec": {
            "affinity": {
                "nodeAffinity": {
                    "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [there]}
                }
            },
            "tolerations": tolerations,
            "priorityClassName": names.PLACEHOLDER_PRIORITY,
            "imagePullSecrets": [{"name": secret} for secret in cluster.pull_secrets],
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "restartPolicy": "Never",
            "activeDeadlineSeconds": _DEADLINE_SECONDS,
            "terminationGracePeriodSeconds": 0,
            "containers": [container],
        },
    }


async def delete(cluster: Informers, pod: Pod) -> None:
    """That very one, and no successor of the same name."""
    meta = pod.metadata
    with suppress(Conflict):
        await cluster.client.delete(kinds.POD, meta.name, namespace=meta.namespace, uid=meta.uid)
