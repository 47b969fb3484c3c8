"""The tags that say whose a group is, and what cluster-autoscaler should expect of its nodes."""

from collections.abc import Mapping

from gpuyard.api import names
from gpuyard.api.pool import PoolSpec
from gpuyard.model.pods import is_device

# On a node group that a pool uses and did not make. The value is the pool's name.
ADOPTED = f"{names.GROUP}/adopted-by"
# On an Auto Scaling group, with the scaler for which its other tags were last written.
SCALER = f"{names.GROUP}/scaler"
# On an Auto Scaling group, numbered: the instances that gpuyard protects from scale-in, since when.
PROTECTED = f"{names.GROUP}/protected-"
AUTOSCALER = "k8s.io/cluster-autoscaler/"
_TEMPLATE = f"{AUTOSCALER}node-template/"
_RESOURCE = f"{_TEMPLATE}resources/"
_IDLE = f"{_TEMPLATE}autoscaling-options/scaledownunneededtime"

# None takes a tag off.
Changes = dict[str, str | None]


def discovery(cluster: str) -> dict[str, str]:
    """EKS puts these on the Auto Scaling group of every managed node group."""
    return {f"{AUTOSCALER}enabled": "true", f"{AUTOSCALER}{cluster}": "owned"}


def for_gpuyard(cluster: str, current: Mapping[str, str]) -> Changes:
    """Takes a group over once. Whoever puts discovery tags back later is not fought."""
    if current.get(SCALER) == "gpuyard":
        return {}
    return {**dict.fromkeys(discovery(cluster)), SCALER: "gpuyard"}


def for_autoscaler(
    cluster: str, current: Mapping[str, str], spec: PoolSpec, node_devices: Mapping[str, int] | None
) -> Changes:
    wanted: Changes = {**discovery(cluster), SCALER: spec.scaler, _IDLE: spec.idle_timeout}
    if not spec.adopt:
        wanted |= {f"{_TEMPLATE}label/{key}": value for key, value in spec.labels.items()}
        wanted |= {f"{_TEMPLATE}taint/{t.key}": f"{t.value}:{t.effect}" for t in spec.taints}
    if node_devices is not None:
        # Without the 0 it would count on the whole GPUs that the instance type has.
        counts = {names.GPU_RESOURCE: 0, **node_devices}
        wanted |= _device_tag_removals(current)
        wanted |= {f"{_RESOURCE}{name}": str(count) for name, count in counts.items()}
    return wanted


def for_release(cluster: str, current: Mapping[str, str]) -> Changes:
    """For an adopted group, as it was before."""
    ours: Changes = {SCALER: None, names.POOL_LABEL: None}
    if current.get(SCALER) == "cluster-autoscaler":
        ours |= {**_device_tag_removals(current), _IDLE: None}
    return {**discovery(cluster), **ours}


def differing(current: Mapping[str, str], wanted: Changes) -> Changes:
    return {key: value for key, value in wanted.items() if current.get(key) != value}


def _device_tag_removals(current: Mapping[str, str]) -> Changes:
    return {key: None for key in current if is_device(key.removeprefix(_RESOURCE))}
