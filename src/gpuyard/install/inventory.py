"""Lists the objects that any release of gpuyard has installed on a cluster."""

from typing import NamedTuple

from gpuyard.api import names
from gpuyard.install.labels import INSTALLED_LABEL, is_ours
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.errors import Forbidden, NotFound
from gpuyard.kube.objects import Meta, MetadataOnly

# Every kind that any release has installed, except the namespace, in the order of deletion: RBAC
# roles go before the admission policy that restricts them.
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
    """The kind and the metadata of an object in the cluster."""

    kind: kinds.Kind
    metadata: Meta

    def __str__(self) -> str:
        return f"{self.kind.kind} {self.metadata.name}"

    async def delete(self, client: Client) -> None:
        meta = self.metadata
        await client.delete(self.kind, meta.name, namespace=meta.namespace or None, uid=meta.uid)


async def installed(client: Client) -> list[Item]:
    """Returns gpuyard's objects, except the namespace, in the order in which to delete them."""
    return [
        item
        for kind in _KINDS
        for item in await items(client, kind, INSTALLED_LABEL)
        if is_ours(item.metadata)
    ]


async def items(client: Client, kind: kinds.Kind, labels: str | None = None) -> list[Item]:
    """Lists the objects of a kind, within gpuyard's namespace if the kind is namespaced."""
    found = await client.list_or_empty(kind, MetadataOnly, namespace=names.NAMESPACE, labels=labels)
    return [Item(kind, each.metadata) for each in found]


async def serves(client: Client, kind: kinds.Kind) -> bool:
    """Returns whether the cluster has a kind.

    Forbidden counts as no, because RBAC refuses a request whether or not the kind exists.
    """
    try:
        await client.list(kind, MetadataOnly, namespace=names.NAMESPACE)
    except (NotFound, Forbidden):
        return False
    return True
