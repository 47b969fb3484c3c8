"""Sends the agent back to a node that had no card, once that node has booted again."""

from gpuyard.api import names
from gpuyard.controller.state.informers import Informers
from gpuyard.kube import kinds
from gpuyard.runtime.workqueue import WorkQueue


class NoGpuLabelController:
    def __init__(self, cluster: Informers) -> None:
        self._cluster = cluster
        self._loop = WorkQueue("reboots", self._reconcile)
        cluster.subscribe(kinds.NODE, self._loop.add)

    async def run(self) -> None:
        await self._loop.run()

    async def _reconcile(self, name: str) -> None:
        if not (node := self._cluster.nodes.get(name)):
            return
        looked = node.metadata.labels.get(names.NO_GPU_LABEL)
        boot = node.status.node_info.boot_id
        if boot and looked not in (None, boot):
            # The version keeps us from removing a label that the agent has written since.
            metadata = {
                "resourceVersion": node.metadata.resource_version,
                "labels": {names.NO_GPU_LABEL: None},
            }
            await self._cluster.client.patch(kinds.NODE, name, {"metadata": metadata})
