"""The properties and tags of an agent pool that concern AKS's hosted cluster-autoscaler."""

from collections.abc import Mapping

from gpuyard.api import names
from gpuyard.api.pool import PoolSpec, seconds
from gpuyard.clouds.aks.agentpool import Properties

# Where we look after AKS's autoscaler: `enabled` if we turned it on, and `found` if it was on.
_AUTOSCALER_TAG = f"{names.GROUP}_autoscaler"
_TEMPLATE = "k8s.io_cluster-autoscaler_node-template_"
_IDLE_TAG = f"{_TEMPLATE}autoscaling-options_scaledownunneededtime"
_OUR_TAGS = (_AUTOSCALER_TAG, _IDLE_TAG, f"{_TEMPLATE}resources_nvidia.com_")


def enabling_changes(
    current: Properties,
    low: int,
    high: int,
    idle_timeout: str,
    node_devices: Mapping[str, int] | None,
) -> Properties:
    """The changes that hand it to AKS's cluster-autoscaler. With no `node_devices`, that part stays."""
    old = current.get("tags", {})
    tags = _without_our_tags(old) if node_devices is not None else dict(old)
    tags[_IDLE_TAG] = f"{seconds(idle_timeout)}s"
    tags[_AUTOSCALER_TAG] = old.get(_AUTOSCALER_TAG) or (
        "found" if current.get("enableAutoScaling") else "enabled"
    )
    if node_devices is not None:
        # Without the zero, it would expect the whole GPUs as well as their slices.
        for resource, count in {names.GPU_RESOURCE: 0, **node_devices}.items():
            tags[f"{_TEMPLATE}resources_{resource.replace('/', '_')}"] = str(count)
    return {"enableAutoScaling": True, "minCount": low, "maxCount": high, "tags": tags}


def undoing_changes(current: Properties) -> Properties:
    """The changes that undo `autoscaled`. There are none for what somebody else set up."""
    tags = current.get("tags", {})
    if _AUTOSCALER_TAG not in tags:
        return {}
    off = {"enableAutoScaling": False, "minCount": None, "maxCount": None}
    return {"tags": _without_our_tags(tags), **(off if tags[_AUTOSCALER_TAG] == "enabled" else {})}


def has_foreign_autoscaler(current: Properties, spec: PoolSpec) -> bool:
    """Whether gpuyard is to scale it, while somebody else has turned AKS's autoscaler on."""
    return spec.scaler == "gpuyard" and bool(
        (current | undoing_changes(current)).get("enableAutoScaling")
    )


def _without_our_tags(tags: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in tags.items() if not name.startswith(_OUR_TAGS)}
