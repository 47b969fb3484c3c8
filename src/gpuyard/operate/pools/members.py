"""Tells which nodes and node groups belong to a pool."""

from collections.abc import Collection, Iterable

from gpuyard.api import names
from gpuyard.api.pool import PoolSpec
from gpuyard.clouds.provider import NodeGroup
from gpuyard.errors import GpuyardError
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.objects import GpuPool, MetadataOnly, Node


def pool_node_names(pool: str, groups: Iterable[NodeGroup], nodes: Iterable[Node]) -> list[str]:
    """Return the nodes that have the pool's label, or whose machine is in one of its groups.

    Nodes of an adopted group do not have the label.
    """
    ids = {machine.provider_id.lower() for group in groups for machine in group.machines} - {""}
    return [
        node.metadata.name
        for node in nodes
        if node.metadata.labels.get(names.POOL_LABEL) == pool
        or node.spec.provider_id.lower() in ids
    ]


async def orphaned_nodes(client: Client, pools: Iterable[GpuPool]) -> dict[str, list[str]]:
    """Return the nodes whose pool label names none of `pools`, by the value of that label."""
    known = {pool.metadata.name for pool in pools}
    found: dict[str, list[str]] = {}
    for node in await client.list(kinds.NODE, MetadataOnly, labels=names.POOL_LABEL):
        if (pool := node.metadata.labels[names.POOL_LABEL]) not in known:
            found.setdefault(pool, []).append(node.metadata.name)
    return found


def refuse_shared_groups(
    spec: PoolSpec, groups: Collection[str], others: Iterable[GpuPool]
) -> None:
    """Raise GpuyardError if one of `groups` belongs to another pool on the same provider."""
    for other in others:
        other_groups = {*other.spec.adopt, *(group.name for group in other.status.groups)}
        if other.spec.provider == spec.provider and (
            shared := sorted(other_groups.intersection(groups))
        ):
            raise GpuyardError(
                f"The group {shared[0]} belongs to the pool {other.metadata.name}.",
                "Nothing was changed. A group can be in one pool only.",
            )
