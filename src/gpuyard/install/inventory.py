"""Finds what installations have left on a cluster."""

from typing import NamedTuple

from gpuyard.api import names
from gpuyard.install.labels import INSTALLED_LABEL, is_ours
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.errors import Forbidden, NotFound
from gpuyard.kube.objects import Meta, MetadataOnly

# Every kind that any release has installed, but for the namespace, in the order to remove them:
# rights go before the limits that narrow them.
_KINDS = (
    kinds.DEPLOYMENT,
    kinds.DAEMON_SET,
    kinds.SERVICE_MONITOR,
    kinds.SERVICE,
    kinds.RUNTIME_CLASS,
    kinds.PRIORITY_CLASS,
    kinds.RESOURCE_QUOTA,
    kinds.ROLE_BINDING,
    kinds.ROLE,
    kinds.CLUSTER_ROLE_BINDING,
    kinds.CLUSTER_ROLE,
    kinds.SECURITY_CONSTRAINTS,
    kinds.ADMISSION_POLICY_BINDING,
    kinds.ADMISSION_POLICY,
    kinds.SECRET,
    kinds.SERVICE_ACCOUNT,
    kinds.CRD,
)


class Item(NamedTuple):
    kind: kinds.Kind
    metadata: Meta

    def __str__(self) -> str:
        return f"{self.kind.kind} {self.metadata.name}"

    async def delete(self, client: Client) -> None:
        meta = self.metadata
        await client.delete(self.kind, meta.name, namespace=meta.namespace or None, uid=meta.uid)


async def installed(client: Client) -> list[Item]:
    return [
        item
        for kind in _KINDS
        for item in await items(client, kind, INSTALLED_LABEL)
        if is_ours(item.metadata)
    ]


async def items(client: Client, kind: kinds.Kind, labels: str | None = None) -> list[Item]:
    """In gpuyard's namespace, if the kind has one. None of a kind that is not served."""
    found = await client.list_or_empty(kind, MetadataOnly, namespace=names.NAMESPACE, labels=labels)
    return [Item(kind, each.metadata) for each in found]


async def serves(client: Client, kind: kinds.Kind) -> bool:
    """A refusal counts as no: RBAC gives one whether or not the kind exists."""
    try:
        await client.list(kind, MetadataOnly, namespace=names.NAMESPACE)
    except (NotFound, Forbidden):
        return False
    return True
