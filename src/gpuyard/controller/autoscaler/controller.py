"""Keeps each pool's books: reads its cloud, places its orders, and writes its status."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import msgspec
from msgspec.structs import replace

from gpuyard.api.meta import Condition, condition, stamped, timestamp
from gpuyard.api.pool import CAN_GROW, READY
from gpuyard.controller.autoscaler.cloud import CloudSync
from gpuyard.controller.autoscaler.state import PoolMachine, PoolState
from gpuyard.controller.autoscaler.unregistered import UnregisteredMachines
from gpuyard.controller.state.informers import Informers
from gpuyard.errors import GpuyardError
from gpuyard.kube import kinds
from gpuyard.kube.errors import NotFound
from gpuyard.kube.objects import GpuPool, Node
from gpuyard.planner.scaleup.plan import POOL_FULL
from gpuyard.runtime.workqueue import WorkQueue
from gpuyard.snapshot import pools


class GpuPoolController:
    """`listeners` get a pool's name whenever its books may have changed."""

    def __init__(self, cluster: Informers) -> None:
        self.loop = WorkQueue("pools", self._reconcile, workers=16)
        self.accounts: dict[str, CloudSync] = {}
        self.listeners: list[Callable[[str], None]] = []
        self._cluster = cluster
        self._node_names: dict[str, str] = {}
        self._provider_ids: dict[str, str] = {}
        self._missing = UnregisteredMachines(cluster, self.accounts)
        cluster.subscribe(kinds.NODE, self._node_changed)
        cluster.subscribe(kinds.GPU_POOL, self._pool_changed)
        cluster.subscribe(kinds.GPU_POLICY, self._policy_changed)

    def membership(self, node: Node) -> tuple[CloudSync, PoolMachine] | None:
        """Of a node whose machine is up, in the first pool by name that has it."""
        if provider_id := node.spec.provider_id.lower():
            for _, account in sorted(self.accounts.items()):
                if member := account.ledger.member(provider_id):
                    return account, member
        return None

    def _node_of(self, provider_id: str) -> Node | None:
        return self._cluster.nodes.get(self._node_names.get(provider_id.lower(), ""))

    def _node_changed(self, name: str) -> None:
        node, old = self._cluster.nodes.get(name), self._provider_ids.pop(name, "")
        if self._node_names.get(old) == name:
            del self._node_names[old]
        if node and (new := node.spec.provider_id.lower()):
            self._provider_ids[name], self._node_names[new] = new, name
        for pool, account in self.accounts.items():
            if account.ledger.knows(self._provider_ids.get(name, old)):
                self.loop.add(pool)

    def _pool_changed(self, name: str) -> None:
        pool, account = self._cluster.pools.get(name), self.accounts.get(name)
        if pool and account and pool.metadata.uid == account.ledger.pool.metadata.uid:
            account.ledger.follow(pool)
        elif pool:
            self.accounts[name] = CloudSync(self._cluster, PoolState(pool, self._node_of))
            self.accounts[name].ledger.follow(pool)
        else:
            self.accounts.pop(name, None)
        self.loop.add(name)

    def _policy_changed(self, _: str) -> None:
        for name in self.accounts:
            self.loop.add(name)

    async def _reconcile(self, name: str) -> float | None:
        if not (account := self.accounts.get(name)):
            self._tell(name)
            return None
        began = time.thread_time()
        try:
            await self._deal(account)
        finally:
            self._tell(name)
            await self._report(account.ledger)
        # On a large and busy pool, this leaves half of the time to everything else.
        await asyncio.sleep(min(time.thread_time() - began, 0.5))
        return max(account.next_look(), 0)

    def _tell(self, name: str) -> None:
        for listener in self.listeners:
            listener(name)

    async def _deal(self, account: CloudSync) -> None:
        """A step that keeps failing holds up no other, since that may be its remedy."""
        ledger = account.ledger
        if ledger.scales:
            await account.attempt("order", account.place_orders)
        await account.attempt("read", account.read_if_due)
        if ledger.scales:
            await account.attempt("cancel", account.cancel_failed_orders)
            await account.attempt("remove", partial(self._missing.remove, account))
        else:
            ledger.orders.clear()
        if ledger.ready and ledger.ready.status == "True":
            offers = self._offers(ledger.view(time.time()))
            ledger.status = replace(ledger.status, offer=next(iter(offers.values()), {}))
            await account.attempt("advertise", partial(account.advertise, offers))

    def _offers(self, pool: GpuPool) -> dict[str, dict[str, int]]:
        policies, offers = self._cluster.read_policies(), {}
        for group in pool.status.groups:
            with suppress(GpuyardError):
                offers[group.name] = pools.template_node_of(pool, group, policies, ()).devices
        return offers

    async def _report(self, ledger: PoolState) -> None:
        now = time.time()
        pool, old = ledger.view(now), ledger.pool.status
        conditions = (*pool.status.conditions, self._growth(pool, now))
        conditions = stamped(conditions, old.conditions, timestamp(), pool.metadata.generation)
        if (status := replace(pool.status, conditions=conditions)) == old:
            return
        kind, meta = kinds.GPU_POOL, pool.metadata
        head = {"apiVersion": kind.api_version, "kind": kind.kind}
        # Spelled out, because encoding the whole would leave out the counts of zero.
        counts = {"size": status.size, "ready": status.ready, "arriving": status.arriving}
        body = {"metadata": {"name": meta.name}, "status": msgspec.to_builtins(status) | counts}
        with suppress(NotFound):
            await self._cluster.client.apply(head | body, subresource="status")
        for each in conditions:
            if each.type == READY and each.status != "True":
                await self._cluster.record(pool, each.reason, each.message, warning=True)

    def _growth(self, pool: GpuPool, now: float) -> Condition:
        found = pools.scale_up_options([pool], self._cluster.read_policies(), (), now)
        closed = list(dict.fromkeys(source.blocked for source in found if source.blocked))
        message = " ".join(each.message for each in closed)
        if all(source.blocked for source in found):
            return condition(CAN_GROW, False, closed[0].reason, message)
        if pool.status.size >= pool.spec.max:
            return condition(CAN_GROW, False, POOL_FULL, "It is at its max.")
        return condition(CAN_GROW, True, "Open", message)
