"""Changes to a group's size.

AWS picks the victim when a size falls below the number of instances, so instances go only by name.
"""

from typing import TYPE_CHECKING, Any

from gpuyard.api.pool import PoolSpec
from gpuyard.clouds.eks import failures, nodegroups
from gpuyard.clouds.eks.aws import Aws
from gpuyard.clouds.eks.nodegroups import NodeGroup
from gpuyard.clouds.provider import Cause, CloudError
from gpuyard.clouds.shares import spread

if TYPE_CHECKING:
    from mypy_boto3_autoscaling.type_defs import AutoScalingGroupTypeDef

_ENDED = ("Successful", "Failed", "Cancelled")


def is_leaving(state: str) -> bool:
    return state.startswith("Terminat")


def counts(state: str) -> bool:
    """Whether an instance in that life-cycle state is one of the desired capacity."""
    return not (is_leaving(state) or state.startswith(("Detach", "Warmed")) or "Standby" in state)


def live(scaling: "AutoScalingGroupTypeDef") -> list[str]:
    return [each["InstanceId"] for each in scaling["Instances"] if counts(each["LifecycleState"])]


def share(spec: PoolSpec, index: int, groups: int) -> tuple[int, int]:
    """The min and max of the group at `index`."""
    if spec.scaler == "gpuyard":
        return 0, spec.max
    return spread(spec.min, groups)[index], spread(spec.max, groups)[index]


def limits(group: NodeGroup, low: int, high: int) -> dict[str, Any]:
    """The scalingConfig that brings a group as close to these as is safe. Empty if it is there."""
    config = group.eks["scalingConfig"]
    # EKS checks the limits against its own copy of the size, which lags.
    sizes = (group.size, config["desiredSize"])
    instances = len(live(group.scaling)) if group.scaling else 0
    wanted = {"minSize": low, "maxSize": max(high, 1, instances, *sizes)}
    if wanted.items() <= config.items():
        return {}
    return wanted | ({"desiredSize": max(low, group.size)} if low > min(sizes) else {})


def grow(aws: Aws, group: NodeGroup, size: int, most: int) -> None:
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
    _resize(aws, group.scaling, size)


def remove(aws: Aws, scaling: "AutoScalingGroupTypeDef", instance: str) -> None:
    """Each request that AWS accepts may lower the size, so it is sent once, and only if no earlier
    one shows in the group or in its activities."""
    if instance not in live(scaling):
        return
    for each in failures.activities(aws, scaling["AutoScalingGroupName"]):
        said = each.get("Description", "")
        if said.startswith("Terminat") and instance in said and each["StatusCode"] not in _ENDED:
            return
    aws.scaling_once.terminate_instance_in_auto_scaling_group(
        InstanceId=instance, ShouldDecrementDesiredCapacity=True
    )


def cancel(aws: Aws, scaling: "AutoScalingGroupTypeDef") -> None:
    name = scaling["AutoScalingGroupName"]
    size = max(len(live(scaling)), scaling["MinSize"])
    if size >= scaling["DesiredCapacity"]:
        return
    for each in failures.activities(aws, name):
        said = each.get("Description", "")
        unseen = not any(instance["InstanceId"] in said for instance in scaling["Instances"])
        if said.startswith("Launch") and each["StatusCode"] not in _ENDED and unseen:
            raise CloudError(Cause.BUSY, f"{name} is launching an instance just now.")
    _resize(aws, scaling, size)
    # There is no conditional write. If a launch came in between, make room for it before AWS acts.
    for now in nodegroups.scaling_groups(aws, [name]).values():
        if len(live(now)) > size:
            _resize(aws, now, len(live(now)))


def _resize(aws: Aws, scaling: "AutoScalingGroupTypeDef", size: int) -> None:
    aws.scaling.set_desired_capacity(
        AutoScalingGroupName=scaling["AutoScalingGroupName"], DesiredCapacity=size
    )
