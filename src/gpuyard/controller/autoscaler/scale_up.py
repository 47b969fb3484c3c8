"""Orders nodes for the pods that no node will take, and tells those pods what is going on."""

import asyncio
import time
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from gpuyard.api.disruption import UPGRADE_TAINT
from gpuyard.controller.autoscaler import nodes
from gpuyard.controller.autoscaler.controller import GpuPoolController
from gpuyard.controller.autoscaler.state import PoolState
from gpuyard.controller.node.missing_agents import MissingAgentController
from gpuyard.controller.state.cluster import ClusterState
from gpuyard.controller.state.informers import Informers
from gpuyard.kube import kinds
from gpuyard.kube.objects import GpuPool, Node
from gpuyard.kube.taints import taint_of
from gpuyard.model.pods import PodInfo
from gpuyard.planner.scaleup import ScaleUpPlan, plan_scale_up
from gpuyard.planner.scheduling import NodeInfo, check, plan
from gpuyard.runtime.workqueue import WorkQueue
from gpuyard.snapshot import own_pods, pools

# Pods that come together are planned together: until it has been quiet for the first of these,
# and no longer than the second.
_QUIET_SECONDS, _BATCH_SECONDS = 0.4, 1.2
# Back-offs and refusals run out with no event to say so.
_LOOK_AGAIN_SECONDS = 3
_SHUN_SECONDS = 3600
_WARNINGS = (pools.BACKED_OFF, pools.STOPPED, pools.NOT_READY, own_pods.IMAGE_BROKEN)


class ScaleUp:
    def __init__(
        self,
        cluster: Informers,
        state: ClusterState,
        keeper: GpuPoolController,
        agents: MissingAgentController,
    ) -> None:
        self.loop = WorkQueue("purchases", self._pass, workers=1)
        self._cluster = cluster
        self._state = state
        self._keeper = keeper
        self._agents = agents
        self._worthy: set[str] = set()
        self._batch: tuple[float, float] | None = None
        # By pod: the groups whose empty node would not do for it, and until when.
        self._shunned: dict[str, dict[str, float]] = {}
        cluster.subscribe(kinds.POD, self._pod_changed)
        keeper.listeners.append(lambda _: self.loop.add(""))

    def is_wanted(self, node: Node, pool: str, group: str) -> bool:
        """Whether a pod that waits could have this node, were it not leaving."""
        host, kind = self._state.node(node.metadata.name), pools.host_name(pool, group)
        waiting = [
            p for p in self._waiting() if p.key in self._worthy and kind not in p.rejected_nodes
        ]
        return bool(host and waiting and plan(waiting, [host.for_scale_up()], time.time()).expected)

    def _pod_changed(self, key: str) -> None:
        pod = self._cluster.pods.get(key)
        if pod and pools.is_worth_a_node(pod):
            if key not in self._worthy:
                now = time.monotonic()
                self._batch = (self._batch[0] if self._batch else now, now)
                self._worthy.add(key)
                self.loop.add("")
        else:
            self._worthy.discard(key)
            self._shunned.pop(key, None)

    async def _pass(self, _: str) -> float | None:
        if self._batch:
            first, last = self._batch
            due = min(first + _BATCH_SECONDS, last + _QUIET_SECONDS)
            if (early := due - time.monotonic()) > 0:
                return early
            self._batch = None
        ledgers = {name: account.ledger for name, account in self._keeper.accounts.items()}
        # A pool that has not been read may have the very nodes on their way that we would buy.
        if not ledgers or not all(ledger.ready for ledger in ledgers.values()):
            return None
        if not (broken := self._agents.broken_image()):
            for ledger in ledgers.values():
                self._keep_minimum(ledger)
        if not self._worthy:
            return _LOOK_AGAIN_SECONDS if broken else None
        began = time.monotonic()
        await self._buy(ledgers, broken)
        await asyncio.sleep(time.monotonic() - began)
        return _LOOK_AGAIN_SECONDS

    def _keep_minimum(self, ledger: PoolState) -> None:
        now = time.time()
        if ledger.scales and (short := ledger.pool.spec.min - ledger.size) > 0:
            found = pools.scale_up_options(
                [ledger.view(now)], self._cluster.read_policies(), (), now
            )
            if source := next((each for each in found if not each.blocked), None):
                self._order(ledger, source.group, short)

    async def _buy(self, ledgers: Mapping[str, PoolState], broken: str) -> None:
        wanting = [pod for pod in self._waiting() if pod.key in self._worthy]
        for ledger in ledgers.values():
            self._learn(ledger, wanting)
        # In this order, a node that arrives or a pod that is bound meanwhile buys too little for a
        # moment, and never too much.
        now = time.time()
        views = [ledger.view(now) for ledger in ledgers.values()]
        absent = {name for ledger in ledgers.values() for name in ledger.absent()}
        existing = (await self._state.snapshot()).nodes.values()
        hosts = [node.for_scale_up() for node in existing if node.name not in absent]
        waiting, worthy = self._waiting(), set(self._worthy)
        policies, daemons = self._cluster.read_policies(), self._cluster.daemon_sets.values()

        def decide(usable: Sequence[NodeInfo]) -> ScaleUpPlan:
            sources = own_pods.close_pools(
                pools.scale_up_options(views, policies, daemons, now), broken
            )
            return plan_scale_up(waiting, usable, sources, now, worthy)

        purchase = await self._state.calculate(decide, hosts)
        if _books(views) != _books(ledger.view(now) for ledger in ledgers.values()):
            self.loop.add("")
            return
        for (pool, group), count in purchase.orders.items():
            self._order(ledgers[pool], group, count)
        self._announce(purchase)

    def _order(self, ledger: PoolState, group: str, count: int) -> None:
        ledger.order(group, count, time.time())
        self._keeper.loop.add(ledger.pool.metadata.name)

    def _announce(self, purchase: ScaleUpPlan) -> None:
        tell = self._state.pending.record
        for key, (pool, _) in purchase.upcoming.items():
            tell(key, "Buying", f"A node of pool {pool} is on its way.", about=pool)
        for key, (reason, message) in purchase.unschedulable.items():
            tell(key, reason, message, warning=reason in _WARNINGS)
        for key, (reason, message) in purchase.skipped.items():
            if reason in _WARNINGS:
                tell(key, reason, message, warning=True)

    def _waiting(self) -> list[PodInfo]:
        now, gone, found = time.time(), self._agents.gone(), []
        for pod in (each.info for each in self._state.pending.all().values()):
            shunned = {kind for kind, end in self._shunned.get(pod.key, {}).items() if end > now}
            # No slice is cut on a node with no agent, and that is no refusal by the scheduler.
            refused = (pod.rejected_nodes - gone) | shunned
            found.append(
                pod if refused == pod.rejected_nodes else replace(pod, rejected_nodes=refused)
            )
        return found

    def _learn(self, ledger: PoolState, pods: list[PodInfo]) -> None:
        """A pod that an empty node would not do for gets no more of the same."""
        for kind, empty in self._empty_nodes(ledger).items():
            newest, there = max(empty, key=nodes.arrival_of), {n.metadata.name for n in empty}
            host, arrived = self._state.node(newest.metadata.name), nodes.arrival_of(newest)
            for pod in (each for each in pods if kind not in each.rejected_nodes):
                # A node that came while the pod waited is what the next one would be.
                unfit = host and pod.created <= arrived and check(pod, host.for_scale_up())
                if unfit or pod.rejected_nodes & there:
                    self._shunned.setdefault(pod.key, {})[kind] = time.time() + _SHUN_SECONDS

    def _empty_nodes(self, ledger: PoolState) -> dict[str, list[Node]]:
        """By the name of their group's future nodes. One that is out of order is no example."""
        found: dict[str, list[Node]] = {}
        for group, _, node in ledger.members():
            if not node or not nodes.has_arrived(node) or node.spec.unschedulable:
                continue
            if taint_of(node, UPGRADE_TAINT):
                continue
            name = node.metadata.name
            sound = not nodes.lacking(node, self._cluster.gpu_nodes.get(name))
            if sound and not nodes.blocking_pods(self._cluster.pods_on(name)):
                found.setdefault(pools.host_name(ledger.pool.metadata.name, group), []).append(node)
        return found


def _books(views: Iterable[GpuPool]) -> list[object]:
    """What an order rests on, and must not have changed while it was planned."""
    return [
        (pool.spec, pool.status.failed_boots, group.name, group.size, group.retry_at)
        for pool in views
        for group in pool.status.groups
    ]
