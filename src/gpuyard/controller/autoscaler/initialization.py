"""Lets pods onto a new node once its GPUs are allocatable, and gives up on one that gets none."""

import time

from msgspec.structs import replace

from gpuyard.api import names
from gpuyard.api.meta import timestamp
from gpuyard.controller.autoscaler import nodes
from gpuyard.controller.autoscaler.controller import GpuPoolController
from gpuyard.controller.autoscaler.state import PoolMachine, PoolState
from gpuyard.controller.state.informers import Informers
from gpuyard.kube import kinds
from gpuyard.kube.objects import GpuNode, Node
from gpuyard.kube.taints import taint_of, taint_patch
from gpuyard.model.quantity import amounts
from gpuyard.model.report import hardware_of
from gpuyard.model.resources import is_gpu
from gpuyard.planner.scaleup.templates import measured_shape
from gpuyard.runtime.workqueue import WorkQueue


class NodeInitialization:
    """The start-up taint is lifted whoever scales the node, and also when its GpuPool is gone."""

    def __init__(self, cluster: Informers, keeper: GpuPoolController) -> None:
        self.loop = WorkQueue("arrivals", self._reconcile)
        self._cluster = cluster
        self._keeper = keeper
        cluster.subscribe_by_node(self.loop.add, kinds.NODE, kinds.GPU_NODE)
        keeper.listeners.append(self._pool_changed)

    def _pool_changed(self, name: str) -> None:
        if account := self._keeper.accounts.get(name):
            shape = account.ledger.status.shape
            for member in account.ledger.members():
                if member.node and not (member.arrived and shape and shape.pci_id):
                    self.loop.add(member.node.metadata.name)

    async def _reconcile(self, name: str) -> float | None:
        if not (node := self._cluster.nodes.get(name)):
            return None
        gpu_node, found = self._cluster.gpu_nodes.get(name), self._keeper.membership(node)
        held = taint_of(node, names.STARTUP_TAINT)
        if not (found or held):
            return None
        if why := nodes.lacking(node, gpu_node):
            if found and found[0].ledger.scales and not nodes.has_arrived(node):
                return await self._await(found[0].ledger, found[1], f"Node {name}: {why}")
            return None
        new = bool(held or not nodes.has_arrived(node))
        if found and gpu_node:
            _measure(found[0].ledger, node, gpu_node, again=new)
        if new:
            patch = taint_patch(node, names.STARTUP_TAINT, None)
            patch["metadata"]["annotations"] = {names.ARRIVED_ANNOTATION: timestamp()}
            await self._cluster.client.patch(kinds.NODE, name, patch)
        if new and found:
            found[0].ledger.welcome(found[1], time.time())
            self._keeper.loop.add(found[0].ledger.pool.metadata.name)
        return None

    async def _await(self, ledger: PoolState, member: PoolMachine, why: str) -> float | None:
        assert member.node
        hopeless = nodes.has_bad_image(self._cluster.gpu_nodes.get(member.node.metadata.name))
        left = ledger.deadline_of(member) - time.time()
        if (hopeless or left <= 0) and ledger.condemn(member, why, whole_image=hopeless):
            self._keeper.loop.add(ledger.pool.metadata.name)
            await self._cluster.record(ledger.pool, "GpusNeverCame", why, warning=True)
        return left if left > 0 else None


def _measure(ledger: PoolState, node: Node, gpu_node: GpuNode, *, again: bool) -> None:
    """A real node knows better than the cloud's catalogue and our estimate."""
    old, cards = ledger.status.shape, hardware_of(gpu_node.status).cards
    # An invalid report must not become the shape of all the pool's future nodes.
    whole = old and len(cards) == old.gpus and all(card.gpu for card in cards)
    if old and whole and (again or not old.pci_id):
        has = {r: n for r, n in amounts(node.status.allocatable).items() if n and not is_gpu(r)}
        ledger.status = replace(ledger.status, shape=measured_shape(gpu_node.status, has))
