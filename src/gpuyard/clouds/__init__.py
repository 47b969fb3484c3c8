"""Node pools at each provider. A provider's SDK is imported only when a pool needs it."""

from importlib import import_module
from types import ModuleType

from gpuyard.api.pool import PoolSpec
from gpuyard.clouds.provider import Provider
from gpuyard.errors import GpuyardError
from gpuyard.kube.client import Client

_EXTRAS = {"boto3": "eks", "botocore": "eks", "azure": "aks"}


def provider_of(name: str, spec: PoolSpec, client: Client) -> Provider:
    """For the pool of that name. Calls nothing yet, though the first import takes a while."""
    provider: Provider = require(spec.provider).Pool(name, spec, client)
    return provider


def require(provider: str) -> ModuleType:
    """Imports a provider, or says which extra to install."""
    try:
        return import_module(f"{__name__}.{provider}")
    except ModuleNotFoundError as error:
        if not (extra := _EXTRAS.get((error.name or "").partition(".")[0])):
            raise
        raise GpuyardError(
            f"Pools on {provider} need the package {error.name}, which is not installed.",
            f"Run: pip install 'gpuyard[{extra}]'",
        ) from None
