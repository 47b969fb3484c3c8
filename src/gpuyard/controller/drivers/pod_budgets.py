"""Keeps a PodDisruptionBudget on each driver pod for as long as its node runs GPU pods.

`kubectl drain` evicts all pods at once, and NVIDIA's image stops its fabric manager when it is
terminated. With the budget, the drain retries the driver pod until the GPU pods have gone.
"""

import asyncio

from gpuyard.api import names
from gpuyard.api.driver import DRIVER
from gpuyard.controller.drivers.pod_status import DriverPod
from gpuyard.controller.drivers.pods import Manifest
from gpuyard.controller.state.informers import Informers
from gpuyard.kube import kinds
from gpuyard.kube.errors import Forbidden, Invalid
from gpuyard.kube.informer import Informer
from gpuyard.kube.objects import Meta, MetadataOnly
from gpuyard.runtime.workqueue import WorkQueue

# A label of a driver pod, with the pod's own UID. A budget can select by labels only.
_POD_UID = f"{names.GROUP}/pod-uid"
_NAME_LABEL = "app.kubernetes.io/name"


class DriverPodBudgets:
    """The driver pods' PodDisruptionBudgets. Each has its pod's name, and is owned by that pod.

    They have their own work queue, so that a refused budget does not delay a driver, and a failing
    upgrade does not delay a drain.
    """

    def __init__(self, cluster: Informers, pods: Informer[DriverPod]) -> None:
        self._cluster = cluster
        self._pods = pods
        self._queue = WorkQueue("driver-budgets", self._reconcile)
        self._in_use: dict[str, bool] = {}
        self._budgets = Informer(
            cluster.client,
            kinds.DISRUPTION_BUDGET,
            MetadataOnly,
            namespace=names.NAMESPACE,
            labels=f"{_NAME_LABEL}={DRIVER}",
            on_change=self._queue.add,
        )

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._budgets.run())
            await self._budgets.synced.wait()
            await self._queue.run()

    def set_in_use(self, key: str, *, in_use: bool) -> None:
        """Records whether the node of the driver pod with this key has GPU pods."""
        if self._pods.get(key):
            self._in_use[key] = in_use
            self._queue.add(key)
        else:
            self._in_use.pop(key, None)

    async def _reconcile(self, key: str) -> None:
        pod, budget = self._pods.get(key), self._budgets.get(key)
        if pod is None or key not in self._in_use:
            return  # A new controller leaves a budget alone until it has looked at the node.
        wanted = self._in_use[key] and not pod.metadata.deletion_timestamp
        if budget:
            meta = budget.metadata
            if not wanted or all(each.uid != pod.metadata.uid for each in meta.owner_references):
                await self._cluster.client.delete(
                    kinds.DISRUPTION_BUDGET, meta.name, namespace=meta.namespace, uid=meta.uid
                )
        elif wanted:
            await self._create(pod)

    async def _create(self, pod: DriverPod) -> None:
        client, meta = self._cluster.client, pod.metadata
        try:
            if meta.labels.get(_POD_UID) != meta.uid:
                label = {"metadata": {"uid": meta.uid, "labels": {_POD_UID: meta.uid}}}
                await client.patch(kinds.POD, meta.name, label, namespace=meta.namespace)
            await client.create(_budget(meta))
        except (Forbidden, Invalid) as error:
            if node := self._cluster.nodes.get(pod.spec.node_name):
                message = f"A drain may evict the driver pod before this node's GPU pods. {error}"
                await self._cluster.record(node, "DisruptionBudgetRefused", message, warning=True)
            raise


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
