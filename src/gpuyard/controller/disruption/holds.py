"""The holds of all nodes, and the budget that they add up to."""

from collections.abc import Callable

import msgspec

from gpuyard.api.disruption import Hold, Reason
from gpuyard.controller.state.informers import Informers
from gpuyard.drain import cordon
from gpuyard.kube import kinds
from gpuyard.kube.errors import Conflict
from gpuyard.kube.objects import Node
from gpuyard.planner.disruption import Holds, budget_size, uses_budget, why_queued


class HoldStore:
    """Stores holds on Nodes, and keeps the copy from which the budget is counted.

    The copy is loaded once, and then follows this controller's own writes. The Node cache may lag
    behind those, and would then admit a node for which the budget has no room.
    `on_budget_freed` is called whenever a node stops counting against the budget.
    """

    def __init__(self, cluster: Informers, on_budget_freed: Callable[[], None]) -> None:
        self.by_node: dict[str, Holds] = {}
        self._cluster = cluster
        self._on_budget_freed = on_budget_freed
        self._budgeted: set[str] = set()
        # Writes that failed in a way that leaves open whether they took effect.
        self._unconfirmed: set[tuple[str, Reason]] = set()
        # By node, until the cache catches up: the versions that we patched, and the result.
        self._written: dict[str, tuple[set[str], Node]] = {}
        for node in cluster.nodes.values():
            for reason, hold in cordon.holds_of(node).items():
                self._remember(node.metadata.name, reason, hold)
        cluster.subscribe(kinds.NODE, self._node_changed)

    def get(self, node: str, reason: Reason) -> Hold | None:
        return self.by_node.get(node, {}).get(reason)

    def why_queued(self, node: str) -> str:
        """Why the budget of the node's policy has no room for the node, or "" if it has."""
        cluster = self._cluster
        policy = cluster.policy_of(node).policy
        stored = cluster.policies.get(policy.name)
        nodes = stored.status.nodes if stored else 1
        size = budget_size(policy.spec.driver.upgrade.max_unavailable, nodes)
        holders = {
            name: self.by_node[name]
            for name in self._budgeted
            if cluster.policy_of(name).policy.name == policy.name
        }
        return why_queued(node, holders, size, cluster.clock.time())

    def latest(self, node: Node) -> Node:
        """`node`, or its newer version if this store has patched it since."""
        outdated, written = self._written.get(node.metadata.name, (set(), node))
        return written if node.metadata.resource_version in outdated else node

    def is_stored(
        self, node: Node, reason: Reason, hold: Hold | None, annotations: cordon.Annotations
    ) -> bool:
        """Whether the Node and the copy in memory both have this hold, or both lack one."""
        name = node.metadata.name
        return (
            self.get(name, reason) == hold
            and (name, reason) not in self._unconfirmed
            and not cordon.changes_anything(cordon.hold_patch(node, reason, hold, annotations))
        )

    async def store(
        self, node: Node, reason: Reason, hold: Hold | None, annotations: cordon.Annotations
    ) -> Node:
        """Sets or removes a hold, and returns the updated Node.

        A new hold counts against the budget before anything is awaited, and a removed one until
        the API server has confirmed its removal.
        """
        if self.is_stored(node, reason, hold, annotations):
            return node
        name, previous = node.metadata.name, self.get(node.metadata.name, reason)
        self._remember(name, reason, hold or previous)
        self._unconfirmed.add((name, reason))
        try:
            node = await self.patch(node, cordon.hold_patch(node, reason, hold, annotations))
        except Conflict:
            self._remember(name, reason, previous)
            raise
        self._unconfirmed.discard((name, reason))
        self._remember(name, reason, hold)
        return node

    async def patch(self, node: Node, patch: dict[str, object]) -> Node:
        """Applies a patch that is pinned to the version of `node`, and returns the result."""
        name = node.metadata.name
        written = msgspec.convert(await self._cluster.client.patch(kinds.NODE, name, patch), Node)
        outdated, _ = self._written.get(name, (set(), node))
        self._written[name] = outdated | {node.metadata.resource_version}, written
        return written

    def _node_changed(self, name: str) -> None:
        node = self._cluster.nodes.get(name)
        if node is None or self.latest(node) is node:
            self._written.pop(name, None)
        if node is None:
            for reason in Reason:
                self._unconfirmed.discard((name, reason))
                self._remember(name, reason, None)

    def _remember(self, node: str, reason: Reason, hold: Hold | None) -> None:
        holds = {key: each for key, each in self.by_node.pop(node, {}).items() if key != reason}
        if hold:
            holds[reason] = hold
        if holds:
            self.by_node[node] = holds
        if uses_budget(holds):
            self._budgeted.add(node)
        elif node in self._budgeted:
            self._budgeted.remove(node)
            self._on_budget_freed()
