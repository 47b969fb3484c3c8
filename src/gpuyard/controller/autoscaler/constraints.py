"""Finds the hard scheduling constraints of a pod that the planner does not model.

The pod cache leaves these fields out to stay small, so they are read from the API server, once
for each system pod on a node that is due for removal.
"""

from collections.abc import Iterable
from typing import Any

from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.errors import KubeError
from gpuyard.planner.scaledown import SystemPod

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


class UnmodelledConstraints:
    """Reads and remembers system pods' constraints, which cannot change while a pod exists."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._by_uid: dict[str, str] = {}

    async def read(self, pods: Iterable[SystemPod]) -> dict[str, str]:
        """Returns `unmodelled_constraint` by pod key, and forgets all other pods."""
        known, self._by_uid, found = self._by_uid, {}, {}
        for pod in pods:
            key = pod.info.key
            try:
                constraint = known[pod.uid] if pod.uid in known else await self._read(key)
            except KubeError:
                found[key] = "a spec that cannot be read now"
            else:
                found[key] = self._by_uid[pod.uid] = constraint
        return found

    async def _read(self, key: str) -> str:
        namespace, name = key.split("/")
        pod = await self._client.get_or_none(kinds.POD, name, dict, namespace=namespace)
        return unmodelled_constraint(pod["spec"]) if pod else ""


def unmodelled_constraint(spec: dict[str, Any]) -> str:
    """Names the first such constraint in a pod's spec, or returns "". Preferences do not count."""
    affinity, volumes = spec.get("affinity", {}), spec.get("volumes", ())
    containers = [*spec.get("initContainers", ()), *spec["containers"]]
    spreads = spec.get("topologySpreadConstraints", ())
    present = {
        "a volume claim": any("persistentVolumeClaim" in v or "ephemeral" in v for v in volumes),
        "required pod affinity": affinity.get("podAffinity", {}).get(_REQUIRED),
        "required pod anti-affinity": affinity.get("podAntiAffinity", {}).get(_REQUIRED),
        "a topology spread constraint": any(
            each["whenUnsatisfiable"] == "DoNotSchedule" for each in spreads
        ),
        "a host port": any(port.get("hostPort") for c in containers for port in c.get("ports", ())),
        "a resource claim": spec.get("resourceClaims"),
    }
    return next((name for name, has in present.items() if has), "")
