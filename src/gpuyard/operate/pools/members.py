"""The Nodes of a pool."""

from collections.abc import Iterable

from gpuyard.api import names
from gpuyard.clouds.provider import Group
from gpuyard.kube.objects import Node


def members(pool: str, groups: Iterable[Group], nodes: Iterable[Node]) -> list[str]:
    """Those of an adopted group lack the label."""
    ids = {machine.provider_id.lower() for group in groups for machine in group.machines} - {""}
    return [
        node.metadata.name
        for node in nodes
        if node.metadata.labels.get(names.POOL_LABEL) == pool
        or node.spec.provider_id.lower() in ids
    ]
