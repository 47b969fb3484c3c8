"""Returns a node that is idle, or whose GPUs never came: taint, probe, look again, drain, delete.

Until its taint says `deleting`, any pod that wants the node gets it back. After that the cloud may
have been told, by this controller or the one before, so the taint stays.
"""

import time
from functools import partial

from gpuyard.api import names
from gpuyard.api.meta import timestamp
from gpuyard.api.pool import seconds
from gpuyard.controller.autoscaler import nodes
from gpuyard.controller.autoscaler.cloud import CloudSync
from gpuyard.controller.autoscaler.controller import GpuPoolController
from gpuyard.controller.autoscaler.scale_up import ScaleUp
from gpuyard.controller.autoscaler.state import PoolMachine, PoolState
from gpuyard.controller.disruption.eviction import evict
from gpuyard.controller.disruption.scheduler_barrier import SchedulerBarrier
from gpuyard.controller.state.informers import Informers
from gpuyard.errors import GpuyardError
from gpuyard.kube import kinds
from gpuyard.kube.objects import Node, Pod
from gpuyard.kube.taints import SETTLE_SECONDS, taint_of, taint_patch
from gpuyard.planner.scheduling import admits
from gpuyard.runtime.workqueue import WorkQueue
from gpuyard.snapshot.pods import node_info, pod_info, seconds_of

_LOOK_AGAIN_SECONDS = 3


class ScaleDown:
    def __init__(self, cluster: Informers, keeper: GpuPoolController, buyer: ScaleUp) -> None:
        self.loop = WorkQueue("departures", self._reconcile)
        self._cluster = cluster
        self._keeper = keeper
        self._buyer = buyer
        self._probes = SchedulerBarrier(cluster, self.loop.add)
        self._idle_since: dict[str, float] = {}
        # Ahead of the cache, so that two nodes do not each count on the other to stay.
        self._tainted_at: dict[str, float] = {}
        self._nodes: dict[str, set[str]] = {}
        cluster.subscribe_by_node(self._node_changed, kinds.NODE, kinds.GPU_NODE, kinds.POD)
        keeper.listeners.append(self._pool_changed)

    def _node_changed(self, name: str) -> None:
        # Here and not in the loop, which a short pod could come and go ahead of.
        if name in self._idle_since and nodes.blocking_pods(self._cluster.pods_on(name)):
            del self._idle_since[name]
        self.loop.add(name)

    def _pool_changed(self, pool: str) -> None:
        old, account = self._nodes.pop(pool, set()), self._keeper.accounts.get(pool)
        if account:
            ledger = account.ledger
            new = self._nodes[pool] = {m.node.metadata.name for m in ledger.members() if m.node}
            ledger.kept = {name: why for name, why in ledger.kept.items() if name in new}
        for name in old | self._nodes.get(pool, set()) | self._tainted_at.keys():
            self.loop.add(name)

    async def _reconcile(self, name: str) -> float | None:
        if not (node := self._cluster.nodes.get(name)):
            self._idle_since.pop(name, None)
            self._tainted_at.pop(name, None)
            await self._probes.end(name)
            return None
        if taint_of(node, names.LEAVING_TAINT):
            self._tainted_at.setdefault(name, time.time())
        found = self._keeper.membership(node)
        if found and found[0].ledger.scales:
            return await self._consider(found[0], found[1], node)
        if all(account.ledger.ready for account in self._keeper.accounts.values()):
            self._idle_since.pop(name, None)
            await self._take_back(node)
        return None

    async def _consider(self, account: CloudSync, member: PoolMachine, node: Node) -> float | None:
        ledger, name, now = account.ledger, node.metadata.name, time.time()
        pods = self._cluster.pods_on(name)
        if work := nodes.blocking_pods(pods):
            self._keep(ledger, name, _of_work(node, work))
            await self._take_back(node)
            return None
        if not member.arrived and member.machine.name not in ledger.condemned:
            return None
        if name not in self._tainted_at and (early := self._due(ledger, member, name) - now) > 0:
            spent = f"It got no GPUs, and is deleted at {timestamp(ledger.deadline_of(member))}."
            self._keep(ledger, name, "" if member.arrived else spent)
            return early
        why = self._held(ledger, member, node, pods)
        if why or (not _committed(node) and self._is_wanted(ledger, member, node)):
            self._keep(ledger, name, why)
            await self._take_back(node)
            # Changes to the node and reads of its pool bring us back. Those to others do not.
            return None if why and not nodes.evictable_pods(pods) else _LOOK_AGAIN_SECONDS
        if not taint_of(node, names.LEAVING_TAINT):
            self._tainted_at[name] = now
            await self._taint(node, nodes.IDLE)
            self._tainted_at[name] = time.time()
            await self._probes.end(name)
        if not (seen := await self._probes.seen_since(node)):
            if time.time() > self._tainted_at[name] + SETTLE_SECONDS:
                self._keep(ledger, name, "The scheduler has not seen its taint yet.")
            return 1
        if (early := seen + SETTLE_SECONDS - time.time()) > 0:
            self._keep(ledger, name, "")
            return early
        return await self._finish(account, member, node)

    def _due(self, ledger: PoolState, member: PoolMachine, name: str) -> float:
        if not member.arrived:
            return ledger.deadline_of(member)
        since = self._idle_since.setdefault(name, time.time())
        return since + seconds(ledger.pool.spec.idle_timeout)

    def _is_wanted(self, ledger: PoolState, member: PoolMachine, node: Node) -> bool:
        return self._buyer.is_wanted(node, ledger.pool.metadata.name, member.group)

    def _held(self, ledger: PoolState, member: PoolMachine, node: Node, pods: list[Pod]) -> str:
        name, least = node.metadata.name, ledger.pool.spec.min
        if why := nodes.do_not_disrupt_reason(
            node, self._cluster.gpu_nodes.get(name), pods, time.time()
        ):
            return why
        if least and member.arrived and node.status.ready and not _committed(node):
            there = (m.node for m in ledger.members() if m.node and m.arrived)
            others = (each.metadata.name for each in there if each.status.ready)
            if sum(other != name and other not in self._tainted_at for other in others) < least:
                return f"The pool's min is {least}."
        for pod in nodes.evictable_pods(pods):
            if not pod.metadata.deletion_timestamp and not self._has_refuge(pod):
                return f"Pod {pod.key} has no other node to go to."
        return ""

    def _has_refuge(self, pod: Pod) -> bool:
        workload = pod_info(pod)
        return any(
            admits(
                workload,
                [node_info(node, (p for p in self._cluster.pods_on(name) if p.consumes_resources))],
            )
            for node in self._cluster.nodes.values()
            if (name := node.metadata.name) != pod.spec.node_name
            and name not in self._tainted_at
            and node.status.ready
        )

    async def _finish(self, account: CloudSync, member: PoolMachine, node: Node) -> float | None:
        ledger, name = account.ledger, node.metadata.name
        pods = await self._pods_now(name)
        if nodes.blocking_pods(pods) or self._held(ledger, member, node, pods):
            return _LOOK_AGAIN_SECONDS
        if lodgers := nodes.evictable_pods(pods):
            reason = f"Node {name} is idle, and is being returned to the cloud."
            staying = [pod.key for pod in lodgers if not await evict(self._cluster, pod, reason)]
            if staying:
                self._keep(ledger, name, f"Pod {staying[0]} may not be evicted yet.")
            # On a node that is down, a pod is never seen to end. And one that has come since the
            # taint tolerates it, so that its replacements would keep coming.
            since = self._tainted_at.get(name, 0)
            older = any(seconds_of(pod.metadata.creation_timestamp) < since for pod in lodgers)
            if staying or (older and node.status.ready):
                return _LOOK_AGAIN_SECONDS
        if not _committed(node):
            # The change brings us back here, for one more look at its pods.
            await self._taint(node, nodes.DELETING)
            return None
        try:
            if not await account.remove(member, partial(self._is_unused, name)):
                return _LOOK_AGAIN_SECONDS
        except GpuyardError as error:
            self._keep(ledger, name, f"The cloud did not delete it. {error}")
            raise
        self._keeper.loop.add(ledger.pool.metadata.name)
        cause = "was idle" if member.arrived else "got no GPUs"
        await self._cluster.record(ledger.pool, "Removed", f"Node {name} {cause}.")
        return None

    async def _pods_now(self, node: str) -> list[Pod]:
        """From the API server itself. The cache may be behind."""
        return await self._cluster.client.list(kinds.POD, Pod, fields=f"spec.nodeName={node}")

    async def _is_unused(self, node: str) -> bool:
        return not nodes.blocking_pods(await self._pods_now(node))

    async def _take_back(self, node: Node) -> None:
        if not _committed(node):
            if taint_of(node, names.LEAVING_TAINT):
                await self._taint(node, None)
            self._tainted_at.pop(node.metadata.name, None)
            await self._probes.end(node.metadata.name)

    async def _taint(self, node: Node, value: str | None) -> None:
        patch = taint_patch(node, names.LEAVING_TAINT, value)
        await self._cluster.client.patch(kinds.NODE, node.metadata.name, patch)

    def _keep(self, ledger: PoolState, name: str, why: str) -> None:
        if ledger.kept.pop(name, "") != why:
            self._keeper.loop.add(ledger.pool.metadata.name)
        if why:
            ledger.kept[name] = why


def _of_work(node: Node, work: list[Pod]) -> str:
    first = min(pod.key for pod in work)
    if not node.status.ready:
        return f"It is down, and pod {first} may still run. If not, delete that pod with --force."
    return "" if any(pod.asks_for_gpus for pod in work) else f"Pod {first} runs there."


def _committed(node: Node) -> bool:
    taint = taint_of(node, names.LEAVING_TAINT)
    return bool(taint and taint.value == nodes.DELETING)
