"""Clones the workers' MachineSets, with their image, subnet and so on, into GPU MachineSets."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any

from gpuyard.api import names
from gpuyard.api.pool import PoolSpec
from gpuyard.clouds.openshift.objects import ROLE_LABEL, SET_LABEL, MachineSet, manifest, set_name
from gpuyard.errors import UsageError
from gpuyard.kube import kinds

_CLUSTER_LABEL = "machine.openshift.io/cluster-api-cluster"
_TYPE_LABEL = "machine.openshift.io/cluster-api-machine-type"
_OS_LABEL = "machine.openshift.io/os-id"
_NODE_LABELS = "capacity.cluster-autoscaler.kubernetes.io/labels"
# These fields depend on the workers' instance type, or on how the workers are paid for.
_NOT_INHERITED = ("capacityReservationId", "cpuOptions", "marketType", "spotMarketOptions")
_LONGEST_LABEL = 63


def sources(sets: Iterable[MachineSet]) -> dict[str, MachineSet]:
    """Return, by zone, the set of x86 Linux workers on AWS with the fewest labels and taints."""

    def extras(each: MachineSet) -> tuple[int, str]:
        node = each.spec.template.spec
        return len(node.taints) + len(node.metadata.labels), each.name

    found: dict[str, MachineSet] = {}
    for each in sorted(sets, key=extras):
        labels = each.spec.template.metadata.labels
        if (
            each.aws.get("kind") == "AWSMachineProviderConfig"
            and labels.get(ROLE_LABEL) == "worker"
            and labels.get(_OS_LABEL) != "Windows"
            and "arch=arm64" not in each.metadata.annotations.get(_NODE_LABELS, "")
            and each.zone
            and not (each.made_for or each.is_mirror)
        ):
            found.setdefault(each.zone, each)
    return dict(sorted(found.items()))


def clone(source: MachineSet, pool: str, spec: PoolSpec, replicas: int) -> dict[str, Any]:
    """Return the manifest of a pool's MachineSet in the zone of `source`.

    It has no start-up taint, because OpenShift puts a Machine's taints back on its Node forever.
    """
    name = set_name(pool, source.zone)
    if (excess := len(name) - _LONGEST_LABEL) > 0:
        raise UsageError(
            f"The MachineSet's name {name} would be too long.",
            f"Give the pool a name of at most {len(pool) - excess} characters.",
        )
    source_labels = source.spec.template.metadata.labels
    selector = {_CLUSTER_LABEL: source_labels.get(_CLUSTER_LABEL, ""), SET_LABEL: name}
    pool_label = {names.POOL_LABEL: pool}
    template = {
        "metadata": {
            "labels": selector | {ROLE_LABEL: "worker", _TYPE_LABEL: "worker"} | pool_label
        },
        "spec": {
            "metadata": {"labels": spec.labels | pool_label},
            "taints": [
                {"key": each.key, "value": each.value, "effect": each.effect}
                for each in spec.taints
            ],
            "providerSpec": {"value": _provider_config(source, pool, spec)},
        },
    }
    wanted = {
        "replicas": replicas,
        "deletePolicy": "Random",  # Despite its name, it prefers Machines that have no node.
        "selector": {"matchLabels": selector},
        "template": template,
    }
    return manifest(kinds.MACHINE_SET, name, pool, spec=wanted)


def differences(machine_set: MachineSet, spec: PoolSpec) -> list[str]:
    """Name the settings in which an existing MachineSet differs from what `spec` asks for."""
    node, aws = machine_set.spec.template.spec, machine_set.aws
    taints = {(each.key, each.value, each.effect) for each in node.taints}
    same = {
        "type": machine_set.instance_type == spec.instance_type,
        "labels": spec.labels.items() <= node.metadata.labels.items(),
        "taints": taints == {(each.key, each.value, each.effect) for each in spec.taints},
        "spot": ("spotMarketOptions" in aws) == spec.spot,
        "disk size": spec.disk_gib in (0, _root_volume(deepcopy(aws)).get("volumeSize")),
    }
    return [what for what, holds in same.items() if not holds]


def _provider_config(source: MachineSet, pool: str, spec: PoolSpec) -> dict[str, Any]:
    aws = {key: deepcopy(value) for key, value in source.aws.items() if key not in _NOT_INHERITED}
    aws["instanceType"] = spec.instance_type
    aws["tags"] = [*(aws.get("tags") or ()), {"name": names.POOL_LABEL, "value": pool}]
    if spec.spot:
        aws["spotMarketOptions"] = {}
    if spec.disk_gib:
        _root_volume(aws)["volumeSize"] = spec.disk_gib
    return aws


def _root_volume(aws: dict[str, Any]) -> dict[str, Any]:
    """Return the root volume's settings. It is the device without a name, added if missing."""
    devices = aws["blockDevices"] = aws.get("blockDevices") or []
    root = next((each for each in devices if not each.get("deviceName")), None)
    if root is None:
        devices.append(root := {})
    volume: dict[str, Any] = root.setdefault("ebs", {})
    return volume
