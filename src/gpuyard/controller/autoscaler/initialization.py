"""Opens a new node to pods once its GPUs are allocatable."""

from gpuyard.api import names
from gpuyard.api.meta import timestamp
from gpuyard.controller.autoscaler.controller import GpuPoolController
from gpuyard.controller.autoscaler.readiness import is_initialized, why_gpus_not_ready
from gpuyard.controller.state.informers import Informers
from gpuyard.kube import kinds
from gpuyard.kube.taints import taint_of, taint_patch
from gpuyard.runtime.workqueue import WorkQueue


class NodeInitialization:
    """Lifts a node's startup taint, and annotates the node as initialized.

    The taint is lifted whichever autoscaler added the node, and also when its GpuPool is gone.
    """

    def __init__(self, cluster: Informers, pools: GpuPoolController) -> None:
        self._queue = WorkQueue("arrivals", self._reconcile)
        self._cluster = cluster
        self._pools = pools
        cluster.subscribe_by_node(self._queue.add, kinds.NODE, kinds.GPU_NODE)
        pools.subscribe(self._pool_changed)

    async def run(self) -> None:
        await self._queue.run()

    def _pool_changed(self, name: str) -> None:
        if view := self._pools.view(name):
            for node in view.nodes_in_transition:
                self._queue.add(node)

    async def _reconcile(self, name: str) -> None:
        if not (node := self._cluster.nodes.get(name)):
            return
        new_in_pool = not is_initialized(node) and self._pools.owns(node.spec.provider_id)
        if not (new_in_pool or taint_of(node, names.STARTUP_TAINT)):
            return
        if not why_gpus_not_ready(node, self._cluster.gpu_nodes.get(name)):
            patch = taint_patch(node, names.STARTUP_TAINT, None)
            now = timestamp(self._cluster.clock.time())
            patch["metadata"]["annotations"] = {names.ARRIVED_ANNOTATION: now}
            await self._cluster.client.patch(kinds.NODE, name, patch)
