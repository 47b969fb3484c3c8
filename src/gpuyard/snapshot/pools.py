"""GpuPools as the planner's sources, for the scaler and for `why` alike."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from gpuyard.api.meta import find, timestamp
from gpuyard.api.pool import MOST_FAILED_BOOTS, READY, GroupStatus
from gpuyard.errors import GpuyardError
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.errors import NotFound
from gpuyard.kube.objects import GpuPool, Meta, Slim
from gpuyard.model.pods import Taint, Workload
from gpuyard.model.policy import Policy
from gpuyard.planner.scaleup import Hindrance, Prospect, Source, prospect
from gpuyard.planner.scheduling import Host
from gpuyard.snapshot.pods import Pod, workload_of

BACKED_OFF = "PoolBackedOff"
STOPPED = "PoolStopped"
NOT_READY = "PoolNotReady"
DELETING = "PoolDeleting"
LEFT_TO_AUTOSCALER = "LeftToAutoscaler"

# As with cluster-autoscaler, pods below it only fill room that is there anyway.
_LOWEST_PRIORITY = -10


class _DaemonSetSpec(Slim, frozen=True):
    template: Pod = Pod()


class DaemonSet(Slim, frozen=True):
    metadata: Meta = Meta()
    spec: _DaemonSetSpec = _DaemonSetSpec()


def daemons_of(daemon_sets: Iterable[DaemonSet]) -> list[Workload]:
    return [workload_of(each.spec.template) for each in daemon_sets]


def is_worth_a_node(pod: Pod) -> bool:
    """Whether it waits for GPUs, and the scheduler has found no way to it that is in hand."""
    if pod.spec.node_name or pod.metadata.deletion_timestamp or pod.status.nominated_node_name:
        return False
    if not (pod.counts and pod.asks_for_gpus) or pod.of_daemon_set:
        return False
    return pod.spec.priority >= _LOWEST_PRIORITY and any(
        # Only the words tell of a volume claim that no node can help with.
        each.reason == "Unschedulable" and "persistentvolumeclaim" not in each.message.lower()
        for each in pod.status.conditions
    )


def host_name(pool: str, group: str) -> str:
    """Of a group's future nodes. No real node can have it."""
    return f"pool/{pool}/{group}"


def prospect_of(
    pool: GpuPool, group: GroupStatus, policies: Sequence[Policy], daemons: Sequence[Workload]
) -> Prospect:
    """Raises GpuyardError if the shape is not known yet, or a new node would refuse its policy."""
    name, shape = pool.metadata.name, pool.status.shape
    if not shape:
        raise GpuyardError(f"The controller has not read the instance type of pool {name} yet.")
    taints = (Taint(each.key, each.value, each.effect) for each in group.taints)
    return prospect(host_name(name, group.name), shape, group.labels, taints, policies, daemons)


def sources(
    pools: Iterable[GpuPool],
    policies: Iterable[Policy],
    daemon_sets: Iterable[DaemonSet],
    now: float,
) -> list[Source]:
    """By the pools' status. A pool whose nodes would offer nothing sells nodes with nothing."""
    policies, daemons, found = list(policies), daemons_of(daemon_sets), []
    for pool in pools:
        name = pool.metadata.name
        for group in pool.status.groups or (GroupStatus(name=""),):
            source = Source(
                pool=name,
                group=group.name,
                prospect=Prospect(host=Host(name=host_name(name, group.name), free={}), offer={}),
                priority=pool.spec.priority,
                room=pool.spec.max - pool.status.size,
                arriving=group.arriving,
                closed=closure(pool, group, now),
            )
            try:
                found.append(replace(source, prospect=prospect_of(pool, group, policies, daemons)))
            except Exception as error:
                # One node's report gave the shape, so any failure must stay with this pool.
                why = Hindrance(NOT_READY, f"Pool {name} would offer nothing: {error}")
                found.append(replace(source, closed=source.closed or why))
    return found


def closure(pool: GpuPool, group: GroupStatus, now: float) -> Hindrance | None:
    """Why gpuyard would order no node from this group, however much room the pool has."""
    name, status = pool.metadata.name, pool.status
    retry = f"`gpuyard pool scale {name} --retry`"
    if pool.deleting:
        then = f"`gpuyard pool delete {name}` finishes that, and `pool create` undoes it."
        return Hindrance(DELETING, f"Pool {name} is being deleted. {then}")
    ready = find(status.conditions, READY)
    if not ready or ready.status != "True":
        cause = ready.message if ready else "The controller has not read it yet."
        return Hindrance(NOT_READY, f"Pool {name} is not ready. {cause}")
    if pool.spec.scaler != "gpuyard":
        return Hindrance(LEFT_TO_AUTOSCALER, f"Pool {name} is scaled by {pool.spec.scaler}.")
    if status.failed_boots >= MOST_FAILED_BOOTS:
        cause = f"{status.boot_failure} Mend the image or the policy, then run {retry}."
        return Hindrance(STOPPED, f"Pool {name} buys no more, as its nodes get no GPUs. {cause}")
    if group.retry_at > now:
        place = f"Pool {name} in {group.zone}" if group.zone else f"Pool {name}"
        then = f"It is tried again at {timestamp(group.retry_at)}, or after {retry}."
        return Hindrance(BACKED_OFF, f"{place}: {group.reason}: {group.message} {then}")
    return None


async def read_pools(client: Client) -> list[GpuPool]:
    """By name. None where the kind is not installed."""
    try:
        return sorted(await client.list(kinds.GPU_POOL, GpuPool), key=lambda p: p.metadata.name)
    except NotFound:
        return []
