"""Decides which resource names are GPUs, and so which pods are GPU pods.

A GPU is advertised as `nvidia.com/gpu`, as `nvidia.com/mig-*`, or under any `nvidia.com/` name
that a sharing rule gives it. NVIDIA's network cards use the same prefix, as in
`nvidia.com/hostdev`, so the name alone does not always decide. `is_gpu` resolves doubt as yes and
`is_known_gpu` as no. Each takes what the caller knows about the node, which removes the doubt.
"""

from collections.abc import Container, Mapping

from gpuyard.api.names import GPU_RESOURCE
from gpuyard.api.policy import PolicySpec

NVIDIA_PREFIX = "nvidia.com/"

_STANDARD_PREFIXES = (GPU_RESOURCE, f"{NVIDIA_PREFIX}mig-")
_NONE: frozenset[str] = frozenset()


def is_gpu(resource: str, foreign: Container[str] = ()) -> bool:
    """Whether a resource is a GPU, a MIG slice or a replica, unless `foreign` says otherwise.

    `foreign` comes from `foreign_resources`. Without it, a network card counts as a GPU. That is
    the safe mistake wherever a GPU pod is waited for or protected.
    """
    return resource.startswith(NVIDIA_PREFIX) and resource not in foreign


def is_known_gpu(resource: str, renamed: Container[str] = ()) -> bool:
    """Whether a resource has one of the standard GPU names, or is among the `renamed` GPUs."""
    return resource.startswith(_STANDARD_PREFIXES) or resource in renamed


def foreign_resources(
    allocatable: Mapping[str, int], reported: Container[str] = (), policy: PolicySpec | None = None
) -> frozenset[str]:
    """The `nvidia.com/` resources that a node advertises and that are not GPUs.

    `reported` has the resources in the node's GpuNode. A name with a count of 0 is not foreign:
    kubelet keeps the name of a GPU that an earlier policy renamed, and pods may still hold it.
    """
    renamed = {rule.rename for rule in policy.sharing} if policy else ()
    found = [
        resource
        for resource, count in allocatable.items()
        if count
        and is_gpu(resource)
        and not (is_known_gpu(resource, renamed) or resource in reported)
    ]
    return frozenset(found) if found else _NONE


def gpu_requests(requests: Mapping[str, int], foreign: Container[str] = ()) -> dict[str, int]:
    """The GPU resources among a pod's requests. A pod that has any is a GPU pod."""
    return {name: count for name, count in requests.items() if count > 0 and is_gpu(name, foreign)}
