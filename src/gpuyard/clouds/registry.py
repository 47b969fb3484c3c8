"""The list of cloud providers. A provider's SDK is imported only when a pool needs it."""

from pkgutil import resolve_name
from typing import Any

from gpuyard.api.pool import PoolSpec
from gpuyard.clouds.provider import NodeGroups, PoolProvisioner
from gpuyard.errors import GpuyardError
from gpuyard.kube.client import Client

# By the value of a GpuPool's `spec.provider`.
PROVIDERS = {
    "aks": "gpuyard.clouds.aks.pool:AksProvider",
    "eks": "gpuyard.clouds.eks.pool:EksProvider",
    "openshift": "gpuyard.clouds.openshift:OpenShiftProvider",
    "sandbox": "gpuyard.clouds.sandbox:SandboxProvider",
}
_EXTRAS = {"boto3": "eks", "botocore": "eks", "azure": "aks"}


def open_node_groups(name: str, spec: PoolSpec, client: Client) -> NodeGroups:
    """Return the node groups of the pool `name`. Calls no cloud, but may import an SDK (slow)."""
    groups: NodeGroups = load_provider(spec.provider)(name, spec, client)
    return groups


def open_provisioner(name: str, spec: PoolSpec, client: Client) -> PoolProvisioner:
    """Return the provisioner of the pool `name`. Calls no cloud, but may import an SDK (slow)."""
    provisioner: PoolProvisioner = load_provider(spec.provider)(name, spec, client)
    return provisioner


def load_provider(provider: str) -> Any:
    """Import a provider's class, or raise an error that names the extra to install."""
    try:
        return resolve_name(PROVIDERS[provider])
    except ModuleNotFoundError as error:
        if not (extra := _EXTRAS.get((error.name or "").partition(".")[0])):
            raise
        raise GpuyardError(
            f"Pools on {provider} need the package {error.name}, which is not installed.",
            f"Run: pip install 'gpuyard[{extra}]'",
        ) from None
