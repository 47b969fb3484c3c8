"""The node groups that a pool makes for itself, with their role and launch template."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from gpuyard.api import names
from gpuyard.api.pool import PoolSpec
from gpuyard.clouds.eks import instances, nodegroups
from gpuyard.clouds.eks.nodegroups import ManagedNodeGroup
from gpuyard.clouds.eks.pool import STARTUP, EksPool
from gpuyard.clouds.eks.provision import group_lifecycle, roles, template
from gpuyard.clouds.eks.provision.cluster import Address
from gpuyard.clouds.eks.provision.quota import check_quota
from gpuyard.clouds.provider import CreatePlan, NodeGroup, Step
from gpuyard.errors import GpuyardError, UsageError
from gpuyard.model.pods import Taint
from gpuyard.runtime.text import join_truncated

if TYPE_CHECKING:
    from mypy_boto3_eks.type_defs import ClusterTypeDef

_RESERVED = re.compile(r"(kubernetes\.io|k8s\.io|eks\.amazonaws\.com)/")


def node_role(cluster: Address, pool: str) -> roles.Role:
    return roles.for_nodes(cluster, f"{pool}-nodes", (names.POOL_LABEL, pool))


def plan_groups(
    fleet: EksPool,
    existing: Sequence[ManagedNodeGroup],
    views: Sequence[NodeGroup],
    described: "ClusterTypeDef",
) -> CreatePlan:
    spec, machine = fleet.spec, fleet.machine
    _check_labels(spec)
    subnets, notes = _subnets(fleet, described)
    running = {instance for group in existing for instance in group.live}
    notes += check_quota(fleet.aws, spec, machine.cpus, running)
    node = NodeGroup(
        name="",
        labels={**spec.labels, names.POOL_LABEL: fleet.pool},
        taints=(*(Taint(each.key, each.value, each.effect) for each in spec.taints), STARTUP),
    )
    working = {}
    for group, view in zip(existing, views, strict=True):
        if group.eks["status"] in ("CREATING", *nodegroups.WORKING):
            _check_fits(spec, group, view, node)
        if group.eks["status"] in nodegroups.WORKING:
            working[group.name] = view
    groups = []
    for zone in subnets:
        name = nodegroups.prefix(fleet.pool) + zone
        labels = fleet.cloud_labels(name, zone, spec.spot) | node.labels
        groups.append(working.get(name) or replace(node, name=name, zone=zone, labels=labels))
    missing = {each.name: subnets[each.zone] for each in groups if each.name not in working}
    ours = {each.name for each in existing}
    if taken := sorted((missing.keys() - ours) & set(nodegroups.listed(fleet.aws, fleet.cluster))):
        raise GpuyardError(
            f"The node group {join_truncated(taken)} exists, and is not this pool's.",
            "Choose another name for the pool, or pass --adopt.",
        )
    return CreatePlan(
        spec=replace(spec, zones=tuple(subnets), disk_gib=spec.disk_gib or template.DISK_GIB),
        shape=machine.shape,
        groups=tuple(groups),
        steps=tuple(_steps(fleet, described, node, missing) if missing else ()),
        notes=tuple(notes),
    )


def _check_labels(spec: PoolSpec) -> None:
    for key, value in spec.labels.items():
        if _RESERVED.match(key) or len(key) > 63 or not value:
            raise UsageError(
                f"EKS does not take the label {key}={value}.",
                "It needs a value, and a key of up to 63 characters that is not under "
                "kubernetes.io, k8s.io or eks.amazonaws.com.",
            )


def _check_fits(spec: PoolSpec, group: ManagedNodeGroup, view: NodeGroup, node: NodeGroup) -> None:
    differences = {
        "instance type": group.eks.get("instanceTypes") != [spec.instance_type],
        "choice of spot": (group.eks.get("capacityType") == "SPOT") != spec.spot,
        "set of labels": not node.labels.items() <= view.labels.items(),
        "set of taints": not set(node.taints) <= set(view.taints),
    }
    for what, differs in differences.items():
        if differs:
            raise GpuyardError(
                f"The pool's node group {group.name} exists with another {what}.",
                "Repeat the command that made it, or delete the pool first.",
            )


def _subnets(fleet: EksPool, described: "ClusterTypeDef") -> tuple[dict[str, list[str]], list[str]]:
    """By zone, in the order in which to try them, and notes on the zones that are left out."""
    vpc, kind = described["resourcesVpcConfig"], fleet.spec.instance_type
    ids = fleet.eks.subnets or vpc["subnetIds"]
    pages = fleet.aws.ec2.get_paginator("describe_subnets").paginate(SubnetIds=ids)
    subnets = [each for page in pages for each in page["Subnets"]]
    if stray := [each["SubnetId"] for each in subnets if each["VpcId"] != vpc["vpcId"]]:
        raise GpuyardError(
            f"{join_truncated(stray)} is not in the cluster's VPC.", "Check --subnet."
        )
    reached = sorted({each["AvailabilityZone"] for each in subnets})
    offered = instances.zones(fleet.aws, kind)
    asked = fleet.spec.zones or reached
    if unreached := [zone for zone in asked if zone not in reached]:
        raise GpuyardError(
            f"No subnet is in {join_truncated(unreached)}. There are some in "
            f"{join_truncated(reached)}.",
            "Check --zone, or pass --subnet.",
        )
    lacking = [zone for zone in asked if zone not in offered]
    if lacking and (fleet.spec.zones or lacking == asked):
        raise GpuyardError(
            f"{kind} is not offered in {join_truncated(lacking)}.",
            f"Use a --zone or a --subnet in {join_truncated(sorted(offered)) or 'another region'}.",
        )
    chosen = {}
    for zone in (each for each in asked if each in offered):
        there = [each for each in subnets if each["AvailabilityZone"] == zone]
        private = [each for each in there if not each["MapPublicIpOnLaunch"]]
        best = there if fleet.eks.subnets else private or there
        chosen[zone] = sorted(each["SubnetId"] for each in best)
    return chosen, [f"{kind} is not offered in {join_truncated(lacking)}."] if lacking else []


def _steps(
    fleet: EksPool,
    described: "ClusterTypeDef",
    node: NodeGroup,
    missing: dict[str, list[str]],
) -> list[Step]:
    aws, spec, eks, cluster = fleet.aws, fleet.spec, fleet.eks, Address.of(described)
    role = node_role(cluster, fleet.pool)
    data = template.contents(aws, described, eks, fleet.machine, spec.disk_gib, node)
    # On a custom image EKS adds its taints after the node has joined, and so could put the
    # start-up taint back.
    taints = [each for each in node.taints if each != STARTUP or not eks.ami]
    request: dict[str, Any] = {
        "clusterName": fleet.cluster,
        "nodeRole": eks.node_role or role.arn,
        "instanceTypes": [spec.instance_type],
        "capacityType": "SPOT" if spec.spot else "ON_DEMAND",
        "scalingConfig": {"minSize": 0, "desiredSize": 0, "maxSize": spec.max},
        "launchTemplate": {"name": template.name_of(cluster, fleet.pool, data), "version": "1"},
        "labels": node.labels,
        "taints": [
            {"key": each.key, "effect": nodegroups.EFFECTS[each.effect]}
            | ({"value": each.value} if each.value else {})
            for each in taints
        ],
        "tags": {names.POOL_LABEL: fleet.pool},
    }
    if not eks.ami:
        request["amiType"] = "AL2023_ARM_64_NVIDIA" if fleet.machine.arm else "AL2023_x86_64_NVIDIA"

    async def create() -> None:
        await group_lifecycle.together(
            group_lifecycle.create(aws, request | {"nodegroupName": name, "subnets": subnets})
            for name, subnets in missing.items()
        )

    return [
        *([] if eks.node_role else role.plan_create(aws)),
        *template.plan_create(aws, cluster, fleet.pool, data),
        Step(f"Create the node groups {', '.join(missing)}", create),
    ]
