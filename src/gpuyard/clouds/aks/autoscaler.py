"""The properties and tags of an agent pool that concern AKS's hosted cluster-autoscaler."""

from collections.abc import Mapping

from gpuyard.api import names
from gpuyard.api.pool import PoolSpec, seconds
from gpuyard.clouds.aks.agentpool import Properties

# On an agent pool whose autoscaler settings gpuyard manages. The value is `enabled` if gpuyard
# turned the autoscaler on, and `found` if it was on already.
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
    """Return the changes that let AKS's cluster-autoscaler scale between `low` and `high`.

    If `node_devices` is None, the tags that describe devices stay as they are.
    """
    old = current.get("tags", {})
    tags = _without_our_tags(old) if node_devices is not None else dict(old)
    tags[_IDLE_TAG] = f"{seconds(idle_timeout)}s"
    tags[_AUTOSCALER_TAG] = old.get(_AUTOSCALER_TAG) or (
        "found" if current.get("enableAutoScaling") else "enabled"
    )
    if node_devices is not None:
        # Without the 0, cluster-autoscaler would expect the whole GPUs as well as their slices.
        for resource, count in {names.GPU_RESOURCE: 0, **node_devices}.items():
            tags[f"{_TEMPLATE}resources_{resource.replace('/', '_')}"] = str(count)
    return {"enableAutoScaling": True, "minCount": low, "maxCount": high, "tags": tags}


def undoing_changes(current: Properties) -> Properties:
    """Return the changes that undo `enabling_changes`. What somebody else set up stays."""
    tags = current.get("tags", {})
    if _AUTOSCALER_TAG not in tags:
        return {}
    off = {"enableAutoScaling": False, "minCount": None, "maxCount": None}
    return {"tags": _without_our_tags(tags), **(off if tags[_AUTOSCALER_TAG] == "enabled" else {})}


def has_foreign_autoscaler(current: Properties, spec: PoolSpec) -> bool:
    """Whether gpuyard should scale the agent pool, but somebody enabled AKS's autoscaler on it."""
    return spec.scaler == "gpuyard" and bool(
        (current | undoing_changes(current)).get("enableAutoScaling")
    )


def _without_our_tags(tags: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in tags.items() if not name.startswith(_OUR_TAGS)}
