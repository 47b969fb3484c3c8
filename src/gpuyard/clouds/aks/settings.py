"""From a pool's spec to an agent pool's properties, and from those to its nodes. No calls."""

import hashlib
import re
from collections.abc import Mapping

from gpuyard.api import names
from gpuyard.api.pool import PoolSpec, seconds
from gpuyard.api.providers.aks import Aks
from gpuyard.clouds.aks.agentpool import Properties, Reading
from gpuyard.clouds.provider import NodeGroup
from gpuyard.errors import UsageError
from gpuyard.model.pods import Taint

# The name of an Azure tag can hold no slash.
POOL_TAG = names.POOL_LABEL.replace("/", "_")
# Where we look after AKS's autoscaler: `enabled` if we turned it on, and `found` if it was on.
_AUTOSCALER_TAG = f"{names.GROUP}_autoscaler"
_TEMPLATE = "k8s.io_cluster-autoscaler_node-template_"
_IDLE_TAG = f"{_TEMPLATE}autoscaling-options_scaledownunneededtime"
_OUR_TAGS = (_AUTOSCALER_TAG, _IDLE_TAG, f"{_TEMPLATE}resources_nvidia.com_")

AKS = "kubernetes.azure.com"
SPOT = Taint(f"{AKS}/scalesetpriority", "spot")
SUBNETS = ("vnetSubnetID", "podSubnetID")
_SUBNET = (
    r"/subscriptions/[\w-]+/resourceGroups/[\w.()-]+/providers/Microsoft\.Network"
    r"/virtualNetworks/[\w.-]+/subnets/[\w.-]+"
)
_OS_SKUS = ("Ubuntu", "AzureLinux", "AzureContainerLinux")


def agent_pool_name(pool: str) -> str:
    """The pool's own name if AKS allows it, else its start and a hash that keeps pools apart."""
    if re.fullmatch(r"[a-z][a-z0-9]{0,10}", pool):
        return pool
    stem = re.sub(r"^[^a-z]+|[^a-z0-9]", "", pool.lower()) or "gpu"
    return stem[:6] + hashlib.sha256(pool.encode()).hexdigest()[:5]


def check(spec: PoolSpec, aks: Aks) -> None:
    """Refuses what AKS would, before anything is made."""
    subnet = "a subnet's full ID, as `az network vnet subnet show --query id` prints it"
    for flag, value, pattern, expected in (
        ("subscription", aks.subscription, r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "its ID"),
        ("resource-group", aks.resource_group, r"[\w.()-]{0,89}[\w()-]", "the group's name"),
        ("cluster", aks.cluster, r"[\w-]{1,63}", "the cluster's name"),
        ("node-subnet", aks.node_subnet, f"|{_SUBNET}", subnet),
        ("pod-subnet", aks.pod_subnet, f"|{_SUBNET}", subnet),
        ("kubernetes-version", aks.kubernetes_version, r"|1(\.[0-9]+){1,2}", "one such as 1.34"),
        ("os-sku", aks.os_sku, f"|({'|'.join(_OS_SKUS)})[0-9]*", f"one of {', '.join(_OS_SKUS)}"),
    ):
        if not re.fullmatch(pattern, value, re.I):
            raise UsageError(f"AKS cannot use --{flag} {value!r}.", f"Give {expected}.")
    if aks.max_pods and not 10 <= aks.max_pods <= 250:
        raise UsageError(f"AKS cannot use --max-pods {aks.max_pods}.", "Give 10 to 250.")
    for key in spec.labels:
        if key.startswith(f"{AKS}/"):
            raise UsageError(f"AKS keeps the label {key} to itself.", "Choose another key.")


def wanted(pool: str, spec: PoolSpec, aks: Aks) -> Properties:
    """What was asked for. AKS puts back a taint that is lifted, so there is none for start-up."""
    properties = {
        "vmSize": spec.instance_type,
        "nodeLabels": spec.labels | {names.POOL_LABEL: pool},
        "nodeTaints": [f"{each.key}={each.value}:{each.effect}" for each in spec.taints],
        "availabilityZones": list(spec.zones),
        "vnetSubnetID": aks.node_subnet,
        "podSubnetID": aks.pod_subnet,
        "maxPods": aks.max_pods,
        "orchestratorVersion": aks.kubernetes_version,
        "osSKU": aks.os_sku,
        "osDiskSizeGB": spec.disk_gib,
        "scaleSetPriority": "Spot" if spec.spot else "Regular",
        # Managed would add a second device plugin, which holds the GPUs while we slice them.
        "gpuProfile": {"driver": "Install", "nvidia": {"managementMode": "Unmanaged"}}
        if aks.driver == "aks"
        else {"driver": "None"},
    }
    return {name: value for name, value in properties.items() if value}


def new(pool: str, spec: PoolSpec, asked: Properties) -> Properties:
    properties = asked | {
        "type": "VirtualMachineScaleSets",
        "mode": "User",
        "osType": "Linux",
        "count": spec.min,
        "enableAutoScaling": False,
        "scaleDownMode": "Delete",
        "tags": {POOL_TAG: pool},
    }
    if spec.spot:
        properties |= {"scaleSetEvictionPolicy": "Delete", "spotMaxPrice": -1}
    return properties


def autoscaled(
    now: Properties, low: int, high: int, idle_timeout: str, offer: Mapping[str, int] | None
) -> Properties:
    """The changes that hand it to AKS's cluster-autoscaler. With no `offer`, that part stays."""
    old = now.get("tags", {})
    tags = _foreign(old) if offer is not None else dict(old)
    tags[_IDLE_TAG] = f"{seconds(idle_timeout)}s"
    tags[_AUTOSCALER_TAG] = old.get(_AUTOSCALER_TAG) or (
        "found" if now.get("enableAutoScaling") else "enabled"
    )
    if offer is not None:
        # Without the zero, it would expect the whole GPUs as well as their slices.
        for resource, count in {names.GPU_RESOURCE: 0, **offer}.items():
            tags[f"{_TEMPLATE}resources_{resource.replace('/', '_')}"] = str(count)
    return {"enableAutoScaling": True, "minCount": low, "maxCount": high, "tags": tags}


def released(now: Properties) -> Properties:
    """The changes that undo `autoscaled`. There are none for what somebody else set up."""
    tags = now.get("tags", {})
    if _AUTOSCALER_TAG not in tags:
        return {}
    off = {"enableAutoScaling": False, "minCount": None, "maxCount": None}
    return {"tags": _foreign(tags), **(off if tags[_AUTOSCALER_TAG] == "enabled" else {})}


def is_taken(now: Properties, spec: PoolSpec) -> bool:
    """Whether gpuyard is to scale it, while somebody else has turned AKS's autoscaler on."""
    return spec.scaler == "gpuyard" and bool((now | released(now)).get("enableAutoScaling"))


def _foreign(tags: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in tags.items() if not name.startswith(_OUR_TAGS)}


def group(name: str, seen: Reading, region: str, spec: PoolSpec) -> NodeGroup:
    now = seen.properties
    zones = now.get("availabilityZones", ())
    zone = zones[0] if len(zones) == 1 else ""
    labels = now.get("nodeLabels", {}) | {
        "agentpool": name,
        f"{AKS}/agentpool": name,
        f"{AKS}/mode": "user",
        f"{AKS}/accelerator": "nvidia",
        "kubernetes.io/os": "linux",
        "kubernetes.io/arch": "arm64" if re.search(r"_GB\d00_", now["vmSize"]) else "amd64",
        "node.kubernetes.io/instance-type": now["vmSize"],
        "topology.kubernetes.io/region": region,
    }
    if zone:
        labels["topology.kubernetes.io/zone"] = f"{region}-{zone}"
    taints = [_taint(each) for each in now.get("nodeTaints", ())]
    if now.get("scaleSetPriority") == "Spot":
        labels[SPOT.key] = SPOT.value
        taints.append(SPOT)
    short = seen.size > sum(machine.state == "up" for machine in seen.machines)
    return NodeGroup(
        name=name,
        zone=zone,
        size=seen.size,
        machines=seen.machines,
        labels=labels,
        taints=tuple(dict.fromkeys(taints)),
        failure=seen.failure if short else None,
        owner="AKS's cluster-autoscaler (enableAutoScaling is on)" if is_taken(now, spec) else "",
    )


def _taint(text: str) -> Taint:
    pair, _, effect = text.rpartition(":")
    key, _, value = pair.partition("=")
    return Taint(key, value, effect)
