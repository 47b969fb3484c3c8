"""Deletes machines that have no Node: they never joined, or they lost it."""

import time
from collections.abc import Mapping
from functools import partial

from gpuyard.api import names
from gpuyard.controller.autoscaler.cloud import CloudSync
from gpuyard.controller.autoscaler.state import PoolMachine, PoolState
from gpuyard.controller.state.informers import Informers


class UnregisteredMachines:
    def __init__(self, cluster: Informers, accounts: Mapping[str, CloudSync]) -> None:
        self._cluster = cluster
        self._accounts = accounts

    async def remove(self, account: CloudSync) -> None:
        ledger = account.ledger
        pool, timeout = ledger.pool, ledger.pool.spec.boot_timeout
        for member, never_joined in ledger.missing(time.time()):
            name = member.machine.name
            why = f"Machine {name} has had no Node for {timeout}."
            if never_joined:
                why = f"Machine {name} did not join the cluster within {timeout}."
            if stray := self._stray(ledger, member):
                why += f" It stays, as it may be node {stray}, whose providerID differs."
            if never_joined:
                ledger.condemn(member, why)
            reason = "NeverJoined" if never_joined else "NodeLost"
            await self._cluster.record(pool, reason, why, warning=True)
            if not stray:
                await account.remove(member, partial(_has_no_node, ledger, member))

    def _stray(self, ledger: PoolState, member: PoolMachine) -> str:
        """A Node that could be this machine, and that would lose its pods with it."""
        last_part = member.machine.provider_id.lower().rpartition("/")[2]
        for node in self._cluster.nodes.values():
            name, provider_id = node.metadata.name, node.spec.provider_id.lower()
            alike = (
                node.metadata.labels.get(names.POOL_LABEL) == ledger.pool.metadata.name
                or name == member.machine.name
                or (last_part and provider_id.endswith(f"/{last_part}"))
                or (not provider_id and self._cluster.gpu_nodes.get(name))
            )
            if alike and not any(a.ledger.knows(provider_id) for a in self._accounts.values()):
                return name
        return ""


async def _has_no_node(ledger: PoolState, member: PoolMachine) -> bool:
    return not ledger.node_of(member.machine.provider_id)
