"""Lets the agent look for GPUs again after a node without any has rebooted."""

from gpuyard.api import names
from gpuyard.controller.state.informers import Informers
from gpuyard.kube import kinds
from gpuyard.runtime.workqueue import WorkQueue


class NoGpuLabelController:
    """Removes the no-GPU label, which keeps the agent off a node, once the boot ID has changed."""

    def __init__(self, cluster: Informers) -> None:
        self._cluster = cluster
        self._queue = WorkQueue("reboots", self._reconcile)
        cluster.subscribe(kinds.NODE, self._queue.add)

    async def run(self) -> None:
        await self._queue.run()

    async def _reconcile(self, name: str) -> None:
        if not (node := self._cluster.nodes.get(name)):
            return
        labelled_boot = node.metadata.labels.get(names.NO_GPU_LABEL)
        boot = node.status.node_info.boot_id
        if boot and labelled_boot not in (None, boot):
            # The version prevents the removal of a label that the agent has written meanwhile.
            metadata = {
                "resourceVersion": node.metadata.resource_version,
                "labels": {names.NO_GPU_LABEL: None},
            }
            await self._cluster.client.patch(kinds.NODE, name, {"metadata": metadata})
