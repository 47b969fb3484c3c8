"""Plans the node groups that a pool creates for itself, with their role and launch template."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from gpuyard.api import names
from gpuyard.api.pool import PoolSpec
from gpuyard.clouds.eks import instances, nodegroups
from gpuyard.clouds.eks.nodegroups import ManagedNodeGroup
from gpuyard.clouds.eks.pool import STARTUP_TAINT, EksPool
from gpuyard.clouds.eks.provision import group_lifecycle, roles, template
from gpuyard.clouds.eks.provision.cluster import ClusterAddress
from gpuyard.clouds.eks.provision.quota import check_quota
from gpuyard.clouds.provider import CreatePlan, NodeGroup, Step
from gpuyard.errors import GpuyardError, UsageError
from gpuyard.model.pods import Taint
from gpuyard.runtime.text import join_truncated

if TYPE_CHECKING:
    from mypy_boto3_eks.type_defs import ClusterTypeDef

_RESERVED = re.compile(r"(kubernetes\.io|k8s\.io|eks\.amazonaws\.com)/")


def node_role(cluster: ClusterAddress, pool: str) -> roles.Role:
    return roles.for_nodes(cluster, f"{pool}-nodes", (names.POOL_LABEL, pool))


def plan_groups(
    pool: EksPool,
    existing: Sequence[ManagedNodeGroup],
    views: Sequence[NodeGroup],
    cluster_info: "ClusterTypeDef",
) -> CreatePlan:
    """Check the spec, and plan a node group for each zone that lacks a working one.

    `views` are the `existing` groups as NodeGroups, in the same order.
    """
    spec, machine = pool.spec, pool.instance_type
    _check_labels(spec)
    subnets, notes = _subnets(pool, cluster_info)
    running = {instance for group in existing for instance in group.active_instances}
    notes += check_quota(pool.aws, spec, machine.cpus, running)
    node = NodeGroup(
        name="",
        labels={**spec.labels, names.POOL_LABEL: pool.name},
        taints=(*(Taint(each.key, each.value, each.effect) for each in spec.taints), STARTUP_TAINT),
    )
    working = {}
    for group, view in zip(existing, views, strict=True):
        if group.eks["status"] in ("CREATING", *nodegroups.WORKING):
            _check_unchanged(spec, group, view, node)
        if group.eks["status"] in nodegroups.WORKING:
            working[group.name] = view
    groups = []
    for zone in subnets:
        name = nodegroups.name_prefix(pool.name) + zone
        labels = pool.cloud_labels(name, zone, spec.spot) | node.labels
        groups.append(working.get(name) or replace(node, name=name, zone=zone, labels=labels))
    missing = {each.name: subnets[each.zone] for each in groups if each.name not in working}
    ours = {each.name for each in existing}
    if taken := sorted(
        (missing.keys() - ours) & set(nodegroups.list_names(pool.aws, pool.cluster))
    ):
        raise GpuyardError(
            f"The node group {join_truncated(taken)} exists, and is not this pool's.",
            "Choose another name for the pool, or pass --adopt.",
        )
    return CreatePlan(
        spec=replace(spec, zones=tuple(subnets), disk_gib=spec.disk_gib or template.DISK_GIB),
        shape=machine.shape,
        groups=tuple(groups),
        steps=tuple(_steps(pool, cluster_info, node, missing) if missing else ()),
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


def _check_unchanged(
    spec: PoolSpec, group: ManagedNodeGroup, view: NodeGroup, node: NodeGroup
) -> None:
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


def _subnets(
    pool: EksPool, cluster_info: "ClusterTypeDef"
) -> tuple[dict[str, list[str]], list[str]]:
    """Return the subnet IDs by zone in order of preference, and notes on omitted zones."""
    vpc, type_name = cluster_info["resourcesVpcConfig"], pool.spec.instance_type
    ids = pool.eks.subnets or vpc["subnetIds"]
    pages = pool.aws.ec2.get_paginator("describe_subnets").paginate(SubnetIds=ids)
    subnets = [each for page in pages for each in page["Subnets"]]
    if outside_vpc := [each["SubnetId"] for each in subnets if each["VpcId"] != vpc["vpcId"]]:
        raise GpuyardError(
            f"{join_truncated(outside_vpc)} is not in the cluster's VPC.", "Check --subnet."
        )
    with_subnet = sorted({each["AvailabilityZone"] for each in subnets})
    offered = instances.zones(pool.aws, type_name)
    asked = pool.spec.zones or with_subnet
    if without_subnet := [zone for zone in asked if zone not in with_subnet]:
        raise GpuyardError(
            f"No subnet is in {join_truncated(without_subnet)}. There are some in "
            f"{join_truncated(with_subnet)}.",
            "Check --zone, or pass --subnet.",
        )
    lacking = [zone for zone in asked if zone not in offered]
    if lacking and (pool.spec.zones or lacking == asked):
        raise GpuyardError(
            f"{type_name} is not offered in {join_truncated(lacking)}.",
            f"Use a --zone or a --subnet in {join_truncated(sorted(offered)) or 'another region'}.",
        )
    chosen = {}
    for zone in (each for each in asked if each in offered):
        in_zone = [each for each in subnets if each["AvailabilityZone"] == zone]
        private = [each for each in in_zone if not each["MapPublicIpOnLaunch"]]
        best = in_zone if pool.eks.subnets else private or in_zone
        chosen[zone] = sorted(each["SubnetId"] for each in best)
    return chosen, [f"{type_name} is not offered in {join_truncated(lacking)}."] if lacking else []


def _steps(
    pool: EksPool,
    cluster_info: "ClusterTypeDef",
    node: NodeGroup,
    missing: dict[str, list[str]],
) -> list[Step]:
    aws, spec, eks, cluster = pool.aws, pool.spec, pool.eks, ClusterAddress.of(cluster_info)
    role = node_role(cluster, pool.name)
    data = template.launch_data(aws, cluster_info, eks, pool.instance_type, spec.disk_gib, node)
    # On a custom image EKS adds its taints after the node has joined, and so could put the
    # start-up taint back.
    taints = [each for each in node.taints if each != STARTUP_TAINT or not eks.ami]
    request: dict[str, Any] = {
        "clusterName": pool.cluster,
        "nodeRole": eks.node_role or role.arn,
        "instanceTypes": [spec.instance_type],
        "capacityType": "SPOT" if spec.spot else "ON_DEMAND",
        "scalingConfig": {"minSize": 0, "desiredSize": 0, "maxSize": spec.max},
        "launchTemplate": {"name": template.name_of(cluster, pool.name, data), "version": "1"},
        "labels": node.labels,
        "taints": [
            {"key": each.key, "effect": nodegroups.EFFECTS[each.effect]}
            | ({"value": each.value} if each.value else {})
            for each in taints
        ],
        "tags": {names.POOL_LABEL: pool.name},
    }
    if not eks.ami:
        request["amiType"] = (
            "AL2023_ARM_64_NVIDIA" if pool.instance_type.arm else "AL2023_x86_64_NVIDIA"
        )

    async def create() -> None:
        await group_lifecycle.run_all(
            group_lifecycle.create(aws, request | {"nodegroupName": name, "subnets": subnets})
            for name, subnets in missing.items()
        )

    return [
        *([] if eks.node_role else role.plan_create(aws)),
        *template.plan_create(aws, cluster, pool.name, data),
        Step(f"Create the node groups {', '.join(missing)}", create),
    ]
