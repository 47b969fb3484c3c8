"""Managed node groups: reading them with their Auto Scaling groups, making and deleting them."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from gpuyard.api import names
from gpuyard.clouds.eks import tags
from gpuyard.clouds.eks.aws import Aws, found

if TYPE_CHECKING:
    from mypy_boto3_autoscaling.type_defs import AutoScalingGroupTypeDef, InstanceTypeDef
    from mypy_boto3_eks.type_defs import NodegroupTypeDef

EFFECTS = {
    "NoSchedule": "NO_SCHEDULE",
    "PreferNoSchedule": "PREFER_NO_SCHEDULE",
    "NoExecute": "NO_EXECUTE",
}
WORKING = ("ACTIVE", "UPDATING", "DEGRADED")


class ManagedNodeGroup(Struct, frozen=True):
    """EKS has the settings. The Auto Scaling group, once there is one, has the size."""

    eks: "NodegroupTypeDef"
    scaling: "AutoScalingGroupTypeDef | None"

    @property
    def name(self) -> str:
        return self.eks["nodegroupName"]

    @property
    def size(self) -> int:
        return self.scaling["DesiredCapacity"] if self.scaling else 0

    @property
    def instances(self) -> "list[InstanceTypeDef]":
        return self.scaling["Instances"] if self.scaling else []

    @property
    def live(self) -> list[str]:
        return [each["InstanceId"] for each in self.instances if counts(each["LifecycleState"])]

    @property
    def scaling_name(self) -> str:
        return self.scaling["AutoScalingGroupName"] if self.scaling else ""

    @property
    def scaling_tags(self) -> dict[str, str]:
        return {each["Key"]: each["Value"] for each in self.scaling["Tags"]} if self.scaling else {}


def is_leaving(state: str) -> bool:
    return state.startswith("Terminat")


def counts(state: str) -> bool:
    """Whether an instance in that life-cycle state is one of the desired capacity."""
    return not (is_leaving(state) or state.startswith(("Detach", "Warmed")) or "Standby" in state)


def prefix(pool: str) -> str:
    """Of a pool's groups, whose names end in their zone and may have 63 characters."""
    if not re.fullmatch(r"[a-z0-9-]{1,28}", pool):
        pool = f"{pool.replace('.', '-')[:19]}-{hashlib.sha256(pool.encode()).hexdigest()[:8]}"
    return f"gpuyard-{pool}-"


def pool_of(group: "NodegroupTypeDef") -> str:
    """The pool that made or adopted it, if any."""
    marks = group.get("tags", {})
    return marks.get(names.POOL_LABEL) or marks.get(tags.ADOPTED, "")


def listed(aws: Aws, cluster: str) -> list[str]:
    pages = aws.eks.get_paginator("list_nodegroups").paginate(clusterName=cluster)
    return sorted(name for page in pages for name in page["nodegroups"])


def find(aws: Aws, cluster: str, name: str) -> "NodegroupTypeDef | None":
    said = found(lambda: aws.eks.describe_nodegroup(clusterName=cluster, nodegroupName=name))
    return said["nodegroup"] if said else None


def read(aws: Aws, cluster: str, wanted: Iterable[str]) -> list[ManagedNodeGroup]:
    """Those that exist."""
    groups = [group for name in wanted if (group := find(aws, cluster, name))]
    behind = [
        [each["name"] for each in group.get("resources", {}).get("autoScalingGroups", ())][:1]
        for group in groups
    ]
    scaling = scaling_groups(aws, [name for each in behind for name in each])
    return [
        ManagedNodeGroup(group, scaling.get(each[0]) if each else None)
        for group, each in zip(groups, behind, strict=True)
    ]


def scaling_groups(aws: Aws, wanted: Sequence[str]) -> "dict[str, AutoScalingGroupTypeDef]":
    if not wanted:  # To AWS that means all of them.
        return {}
    paginator = aws.scaling.get_paginator("describe_auto_scaling_groups")
    pages = paginator.paginate(AutoScalingGroupNames=wanted)
    return {g["AutoScalingGroupName"]: g for page in pages for g in page["AutoScalingGroups"]}


def retag(aws: Aws, group: ManagedNodeGroup, wanted: tags.Changes) -> None:
    """Of its Auto Scaling group. Writes only what differs."""
    if not group.scaling:
        return
    changes = tags.differing(group.scaling_tags, wanted)
    where = {"ResourceId": group.scaling_name}
    where |= {"ResourceType": "auto-scaling-group"}
    gone: Any = [{**where, "Key": key} for key, value in changes.items() if value is None]
    new: Any = [
        {**where, "Key": key, "Value": value, "PropagateAtLaunch": key == names.POOL_LABEL}
        for key, value in changes.items()
        if value is not None
    ]
    # In this order, since one of the new tags says that the work is done.
    if gone:
        aws.scaling_writer.delete_tags(Tags=gone)
    if new:
        aws.scaling_writer.create_or_update_tags(Tags=new)
