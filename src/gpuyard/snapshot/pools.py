"""GpuPools as the planner's sources, for the scaler and for `why` alike."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from gpuyard.api.meta import find, timestamp
from gpuyard.api.pool import MAX_FAILED_BOOTS, READY, GroupStatus
from gpuyard.errors import GpuyardError
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.errors import NotFound
from gpuyard.kube.objects import GpuPool, KubeStruct, Meta, Pod
from gpuyard.model.pods import PodInfo, Taint
from gpuyard.model.policy import Policy
from gpuyard.planner.scaleup import NodeGroupOption, NoScaleUpReason, TemplateNode, template_node
from gpuyard.planner.scheduling import NodeInfo
from gpuyard.snapshot.pods import pod_info

BACKED_OFF = "PoolBackedOff"
STOPPED = "PoolStopped"
NOT_READY = "PoolNotReady"
DELETING = "PoolDeleting"
LEFT_TO_AUTOSCALER = "LeftToAutoscaler"

# As with cluster-autoscaler, pods below it only fill room that is there anyway.
_LOWEST_PRIORITY = -10


class _DaemonSetSpec(KubeStruct, frozen=True):
    template: Pod = Pod()


class DaemonSet(KubeStruct, frozen=True):
    metadata: Meta = Meta()
    spec: _DaemonSetSpec = _DaemonSetSpec()


def daemons_of(daemon_sets: Iterable[DaemonSet]) -> list[PodInfo]:
    return [pod_info(each.spec.template) for each in daemon_sets]


def is_worth_a_node(pod: Pod) -> bool:
    """Whether it waits for GPUs, and the scheduler has found no way to it that is in hand."""
    if pod.spec.node_name or pod.metadata.deletion_timestamp or pod.status.nominated_node_name:
        return False
    if not (pod.consumes_resources and pod.asks_for_gpus) or pod.of_daemon_set:
        return False
    return pod.spec.priority >= _LOWEST_PRIORITY and any(
        # Only the words tell of a volume claim that no node can help with.
        each.reason == "Unschedulable" and "persistentvolumeclaim" not in each.message.lower()
        for each in pod.status.conditions
    )


def host_name(pool: str, group: str) -> str:
    """Of a group's future nodes. No real node can have it."""
    return f"pool/{pool}/{group}"


def template_node_of(
    pool: GpuPool, group: GroupStatus, policies: Sequence[Policy], daemons: Sequence[PodInfo]
) -> TemplateNode:
    """Raises GpuyardError if the shape is not known yet, or a new node would refuse its policy."""
    name, shape = pool.metadata.name, pool.status.shape
    if not shape:
        raise GpuyardError(f"The controller has not read the instance type of pool {name} yet.")
    taints = (Taint(each.key, each.value, each.effect) for each in group.taints)
    return template_node(
        host_name(name, group.name), shape, group.labels, taints, policies, daemons
    )


def scale_up_options(
    pools: Iterable[GpuPool],
    policies: Iterable[Policy],
    daemon_sets: Iterable[DaemonSet],
    now: float,
) -> list[NodeGroupOption]:
    """By the pools' status. A pool whose nodes would offer nothing sells nodes with nothing."""
    policies, daemons, found = list(policies), daemons_of(daemon_sets), []
    for pool in pools:
        name = pool.metadata.name
        for group in pool.status.groups or (GroupStatus(name=""),):
            source = NodeGroupOption(
                pool=name,
                group=group.name,
                template=TemplateNode(
                    node=NodeInfo(name=host_name(name, group.name), free={}), devices={}
                ),
                priority=pool.spec.priority,
                headroom=pool.spec.max - pool.status.size,
                arriving=group.arriving,
                blocked=why_blocked(pool, group, now),
            )
            try:
                found.append(
                    replace(source, template=template_node_of(pool, group, policies, daemons))
                )
            except Exception as error:
                # One node's report gave the shape, so any failure must stay with this pool.
                why = NoScaleUpReason(NOT_READY, f"Pool {name} would offer nothing: {error}")
                found.append(replace(source, blocked=source.blocked or why))
    return found


def why_blocked(pool: GpuPool, group: GroupStatus, now: float) -> NoScaleUpReason | None:
    """Why gpuyard would order no node from this group, however much room the pool has."""
    name, status = pool.metadata.name, pool.status
    retry = f"`gpuyard pool scale {name} --retry`"
    if pool.deleting:
        then = f"`gpuyard pool delete {name}` finishes that, and `pool create` undoes it."
        return NoScaleUpReason(DELETING, f"Pool {name} is being deleted. {then}")
    ready = find(status.conditions, READY)
    if not ready or ready.status != "True":
        cause = ready.message if ready else "The controller has not read it yet."
        return NoScaleUpReason(NOT_READY, f"Pool {name} is not ready. {cause}")
    if pool.spec.scaler != "gpuyard":
        return NoScaleUpReason(LEFT_TO_AUTOSCALER, f"Pool {name} is scaled by {pool.spec.scaler}.")
    if status.failed_boots >= MAX_FAILED_BOOTS:
        cause = f"{status.boot_failure} Mend the image or the policy, then run {retry}."
        return NoScaleUpReason(
            STOPPED, f"Pool {name} buys no more, as its nodes get no GPUs. {cause}"
        )
    if group.retry_at > now:
        place = f"Pool {name} in {group.zone}" if group.zone else f"Pool {name}"
        then = f"It is tried again at {timestamp(group.retry_at)}, or after {retry}."
        return NoScaleUpReason(BACKED_OFF, f"{place}: {group.reason}: {group.message} {then}")
    return None


async def read_pools(client: Client) -> list[GpuPool]:
    """By name. None where the kind is not installed."""
    try:
        return sorted(await client.list(kinds.GPU_POOL, GpuPool), key=lambda p: p.metadata.name)
    except NotFound:
        return []
