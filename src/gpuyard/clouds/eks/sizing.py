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

_FINISHED_STATUSES = ("Successful", "Failed", "Cancelled")


def limits_of_group(spec: PoolSpec, index: int, groups: int) -> tuple[int, int]:
    """The min and max of the group at `index`."""
    if spec.scaler == "gpuyard":
        return 0, spec.max
    return spread(spec.min, groups)[index], spread(spec.max, groups)[index]


def scaling_config(group: ManagedNodeGroup, low: int, high: int) -> dict[str, Any]:
    """The scalingConfig that brings a group as close to these as is safe. Empty if it is there."""
    config = group.eks["scalingConfig"]
    # EKS checks the limits against its own copy of the size, which lags.
    sizes = (group.size, config["desiredSize"])
    wanted = {"minSize": low, "maxSize": max(high, 1, len(group.active_instances), *sizes)}
    if wanted.items() <= config.items():
        return {}
    return wanted | ({"desiredSize": max(low, group.size)} if low > min(sizes) else {})


def grow(aws: Aws, group: ManagedNodeGroup, size: int, max_size: int) -> None:
    status = group.eks["status"]
    if group.size >= size:
        return
    if status not in nodegroups.WORKING or not group.asg:
        raise CloudError(
            Cause.BUSY if status == "CREATING" else Cause.OTHER,
            f"The node group {group.name} is {status}, and takes no order.",
            "`gpuyard pool create` finishes or replaces a group of its own.",
        )
    if group.asg["MaxSize"] < size <= max_size:
        raise CloudError(Cause.BUSY, f"EKS has not yet raised the limit of {group.name}.")
    _resize(aws, group, size)


def remove(aws: Aws, group: ManagedNodeGroup, instance: str) -> None:
    """Each request that AWS accepts may lower the size, so it is sent once, and only if no earlier
    one shows in the group or in its activities."""
    if instance not in group.active_instances:
        return
    for each in failures.activities(aws, group.asg_name):
        description = each.get("Description", "")
        if (
            description.startswith("Terminat")
            and instance in description
            and each["StatusCode"] not in _FINISHED_STATUSES
        ):
            return
    aws.autoscaling_writer.terminate_instance_in_auto_scaling_group(
        InstanceId=instance, ShouldDecrementDesiredCapacity=True
    )


def cancel(aws: Aws, group: ManagedNodeGroup) -> None:
    size = max(len(group.active_instances), group.asg["MinSize"] if group.asg else 0)
    if size >= group.size:
        return
    # There is no conditional write, and AWS keeps trying, so a launch may come in between.
    protection.protect(aws, group)
    _resize(aws, group, size)
    for asg in nodegroups.read_asgs(aws, [group.asg_name]).values():
        keep_surplus_instances(aws, ManagedNodeGroup(group.eks, asg))


def keep_surplus_instances(aws: Aws, group: ManagedNodeGroup) -> None:
    """Keeps an instance that came in spite of a cancel, if AWS has not taken it back yet."""
    if len(group.active_instances) > group.size:
        _resize(aws, group, len(group.active_instances))


def _resize(aws: Aws, group: ManagedNodeGroup, size: int) -> None:
    aws.autoscaling_writer.set_desired_capacity(
        AutoScalingGroupName=group.asg_name, DesiredCapacity=size
    )
