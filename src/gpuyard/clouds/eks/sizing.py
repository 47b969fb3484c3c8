"""Changes to a group's size.

AWS picks the victim when a size falls below the number of instances, so instances go only by name,
and are protected before a size is lowered in any other way.
"""

from typing import Any

from gpuyard.api.pool import PoolSpec
from gpuyard.clouds.eks import failures, nodegroups, protection
from gpuyard.clouds.eks.aws import Aws
from gpuyard.clouds.eks.nodegroups import ManagedNodeGroup
from gpuyard.clouds.limits import spread
from gpuyard.clouds.provider import Cause, CloudError

_ENDED = ("Successful", "Failed", "Cancelled")


def share(spec: PoolSpec, index: int, groups: int) -> tuple[int, int]:
    """The min and max of the group at `index`."""
    if spec.scaler == "gpuyard":
        return 0, spec.max
    return spread(spec.min, groups)[index], spread(spec.max, groups)[index]


def limits(group: ManagedNodeGroup, low: int, high: int) -> dict[str, Any]:
    """The scalingConfig that brings a group as close to these as is safe. Empty if it is there."""
    config = group.eks["scalingConfig"]
    # EKS checks the limits against its own copy of the size, which lags.
    sizes = (group.size, config["desiredSize"])
    wanted = {"minSize": low, "maxSize": max(high, 1, len(group.live), *sizes)}
    if wanted.items() <= config.items():
        return {}
    return wanted | ({"desiredSize": max(low, group.size)} if low > min(sizes) else {})


def grow(aws: Aws, group: ManagedNodeGroup, size: int, most: int) -> None:
    status = group.eks["status"]
    if group.size >= size:
        return
    if status not in nodegroups.WORKING or not group.scaling:
        raise CloudError(
            Cause.BUSY if status == "CREATING" else Cause.OTHER,
            f"The node group {group.name} is {status}, and takes no order.",
            "`gpuyard pool create` finishes or replaces a group of its own.",
        )
    if group.scaling["MaxSize"] < size <= most:
        raise CloudError(Cause.BUSY, f"EKS has not yet raised the limit of {group.name}.")
    _resize(aws, group, size)


def remove(aws: Aws, group: ManagedNodeGroup, instance: str) -> None:
    """Each request that AWS accepts may lower the size, so it is sent once, and only if no earlier
    one shows in the group or in its activities."""
    if instance not in group.live:
        return
    for each in failures.activities(aws, group.scaling_name):
        said = each.get("Description", "")
        if said.startswith("Terminat") and instance in said and each["StatusCode"] not in _ENDED:
            return
    aws.scaling_writer.terminate_instance_in_auto_scaling_group(
        InstanceId=instance, ShouldDecrementDesiredCapacity=True
    )


def cancel(aws: Aws, group: ManagedNodeGroup) -> None:
    size = max(len(group.live), group.scaling["MinSize"] if group.scaling else 0)
    if size >= group.size:
        return
    # There is no conditional write, and AWS keeps trying, so a launch may come in between.
    protection.protect(aws, group)
    _resize(aws, group, size)
    for now in nodegroups.scaling_groups(aws, [group.scaling_name]).values():
        make_room(aws, ManagedNodeGroup(group.eks, now))


def make_room(aws: Aws, group: ManagedNodeGroup) -> None:
    """Keeps an instance that came in spite of a cancel, if AWS has not taken it back yet."""
    if len(group.live) > group.size:
        _resize(aws, group, len(group.live))


def _resize(aws: Aws, group: ManagedNodeGroup, size: int) -> None:
    aws.scaling_writer.set_desired_capacity(
        AutoScalingGroupName=group.scaling_name, DesiredCapacity=size
    )
