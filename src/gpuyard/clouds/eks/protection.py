"""Scale-in protection, for the moments in which a group may have more instances than its size.

It does not say who set it, so tags on the Auto Scaling group name the instances that have ours.
They are written first and taken off last, so that nothing is forgotten if the controller dies.
"""

import time
from collections.abc import Iterable

from gpuyard.clouds.eks import failures, nodegroups, tags
from gpuyard.clouds.eks.aws import Aws
from gpuyard.clouds.eks.nodegroups import ManagedNodeGroup
from gpuyard.clouds.provider import Cause, CloudError

# Far longer than a read lags, or than a launch takes to show.
HOLD_SECONDS = 120
# A tag's value holds 256 characters.
_PER_TAG = 12
_PER_CALL = 50
_PROTECTABLE = ("InService", "EnteringStandby", "Standby")


def protect(aws: Aws, group: ManagedNodeGroup) -> None:
    """Leaves AWS no victim but an instance that is launched from now on."""
    if _is_launching(aws, group):
        raise CloudError(Cause.BUSY, f"{group.name} is launching an instance just now.")
    unprotected = {
        each["InstanceId"] for each in group.instances if not each["ProtectedFromScaleIn"]
    }
    to_record = _protectable(group, _protected_by_gpuyard(group) | unprotected)
    record: tags.Changes = {
        f"{tags.PROTECTED}{index}": " ".join([f"{time.time():.0f}", *batch])
        for index, batch in enumerate(_batches(to_record, _PER_TAG))
    }
    nodegroups.update_asg_tags(aws, group, record)
    # Also those that seem to have it, since the read may be from before it was lifted.
    _set_protection(aws, group, group.active_instances, protected=True)


def lift_if_safe(aws: Aws, group: ManagedNodeGroup) -> None:
    times = [int(words[0]) for words in _records(group).values() if words and words[0].isdecimal()]
    if not is_active(group) or time.time() < max(times, default=0) + HOLD_SECONDS:
        return
    surplus = len(group.active_instances) - group.size
    # A group that is short may have been read before a cancel. With a surplus, AWS has yet to take
    # the newcomer, unless there is none and somebody else wants the group smaller.
    settled = surplus == 0 or (
        surplus > 0 and _protected_by_gpuyard(group).issuperset(group.active_instances)
    )
    if settled and not _is_launching(aws, group):
        lift(aws, group)


def lift(aws: Aws, group: ManagedNodeGroup) -> None:
    _set_protection(aws, group, _protected_by_gpuyard(group), protected=False)
    nodegroups.update_asg_tags(aws, group, dict.fromkeys(_records(group)))


def is_active(group: ManagedNodeGroup) -> bool:
    return bool(_records(group))


def _records(group: ManagedNodeGroup) -> dict[str, list[str]]:
    """By tag: the time, and then instances."""
    return {k: v.split() for k, v in group.asg_tags.items() if k.startswith(tags.PROTECTED)}


def _protected_by_gpuyard(group: ManagedNodeGroup) -> set[str]:
    return {instance for words in _records(group).values() for instance in words[1:]}


def _is_launching(aws: Aws, group: ManagedNodeGroup) -> bool:
    """Whether an instance is too new to be protected, or to show in this read of the group."""
    if len(_protectable(group, group.active_instances)) < len(group.active_instances):
        return True
    known = {each["InstanceId"] for each in group.instances}
    launches = []
    for each in failures.activities(aws, group.asg_name):
        words = each.get("Description", "").split()
        if words[:1] != ["Launching"]:
            known.update(word for word in words if word.startswith("i-"))  # It has left since.
        elif each["StatusCode"] not in ("Failed", "Cancelled"):
            launches.append(words)
    return any(map(known.isdisjoint, launches))


def _protectable(group: ManagedNodeGroup, instances: Iterable[str]) -> list[str]:
    eligible = {e["InstanceId"] for e in group.instances if e["LifecycleState"] in _PROTECTABLE}
    return sorted(eligible.intersection(instances))


def _set_protection(
    aws: Aws, group: ManagedNodeGroup, instances: Iterable[str], *, protected: bool
) -> None:
    for batch in _batches(_protectable(group, instances), _PER_CALL):
        aws.autoscaling_writer.set_instance_protection(
            AutoScalingGroupName=group.asg_name,
            InstanceIds=batch,
            ProtectedFromScaleIn=protected,
        )


def _batches(items: list[str], size: int) -> list[list[str]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
