"""Keeps a PodDisruptionBudget on each driver pod for as long as its node runs GPU jobs.

`kubectl drain` evicts all pods at once, and NVIDIA's image stops its fabric manager when it is told
to end. With the budget the drain retries the driver pod until the jobs have gone.
"""

from collections.abc import Callable

from gpuyard.api import names
from gpuyard.api.driver import DRIVER
from gpuyard.controller.drivers.pods import Manifest, pod_name
from gpuyard.controller.drivers.progress import OurPod
from gpuyard.kube import kinds
from gpuyard.kube.cache import Cache
from gpuyard.kube.client import Client
from gpuyard.kube.objects import Meta, MetadataOnly

# A label of a driver pod, with the pod's own UID. A budget can select by labels only.
_POD_UID = f"{names.GROUP}/pod-uid"
_NAME_LABEL = "app.kubernetes.io/name"


class Budgets:
    """The driver pods' budgets. Each has its pod's name, and is deleted with that pod."""

    def __init__(self, client: Client, on_change: Callable[[str], None]) -> None:
        """`on_change` gets the key of a budget that changed, which is also its pod's."""
        self._client = client
        self.cache = Cache(
            client,
            kinds.DISRUPTION_BUDGET,
            MetadataOnly,
            namespace=names.NAMESPACE,
            labels=f"{_NAME_LABEL}={DRIVER}",
            on_change=on_change,
        )

    async def reconcile(self, node: str, pod: OurPod | None, *, in_use: bool) -> None:
        name, here = pod_name(DRIVER, node), names.NAMESPACE
        wanted = pod.metadata if pod and in_use and not pod.metadata.deletion_timestamp else None
        if budget := self.cache.get(f"{here}/{name}"):
            owners = [owner.uid for owner in budget.metadata.owner_references]
            if not wanted or wanted.uid not in owners:
                uid = budget.metadata.uid
                await self._client.delete(kinds.DISRUPTION_BUDGET, name, namespace=here, uid=uid)
        elif wanted:
            if wanted.labels.get(_POD_UID) != wanted.uid:
                label = {"metadata": {"uid": wanted.uid, "labels": {_POD_UID: wanted.uid}}}
                await self._client.patch(kinds.POD, name, label, namespace=here)
            await self._client.create(_budget(wanted))


def _budget(pod: Meta) -> Manifest:
    return {
        "apiVersion": kinds.DISRUPTION_BUDGET.api_version,
        "kind": kinds.DISRUPTION_BUDGET.kind,
        "metadata": {
            "name": pod.name,
            "namespace": pod.namespace,
            "labels": {_NAME_LABEL: DRIVER, "app.kubernetes.io/part-of": "gpuyard"},
            "ownerReferences": [
                {"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.uid}
            ],
        },
        # maxUnavailable works only for pods whose owner has a number of replicas.
        "spec": {"minAvailable": 1, "selector": {"matchLabels": {_POD_UID: pod.uid}}},
    }
