"""Finds the cluster's workloads that a change of policies would take a resource from."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.errors import Forbidden
from gpuyard.kube.objects import Condition, GpuNode, GpuPool, KubeStruct, Meta, Pod
from gpuyard.model.pods import NODE_NAME, PodInfo, Requirement
from gpuyard.model.policy import Policy, select_policy
from gpuyard.model.report import hardware_of
from gpuyard.model.resources import is_gpu
from gpuyard.planner.losses import Comparison, idle_node, with_node_labels
from gpuyard.planner.scheduling import NodeInfo
from gpuyard.snapshot.pods import pod_info
from gpuyard.snapshot.pools import scale_up_options

_CONTROLLERS = (
    kinds.DEPLOYMENT,
    kinds.Kind("apps/v1", "StatefulSet", "statefulsets", True),
    kinds.DAEMON_SET,
    kinds.Kind("batch/v1", "CronJob", "cronjobs", True),
    kinds.Kind("batch/v1", "Job", "jobs", True),
)


class WorkloadLoss(msgspec.Struct, frozen=True):
    """A workload whose new pods could no longer get `resources` on `nodes`.

    `remaining` counts the nodes that could still take them. A pool's group of future nodes counts
    as one node, named `pool/POOL/GROUP`.
    """

    kind: str
    namespace: str
    name: str
    resources: dict[str, int]
    nodes: tuple[str, ...]
    remaining: int


class _JobSpec(KubeStruct, frozen=True):
    template: Pod = Pod()


class _JobTemplate(KubeStruct, frozen=True):
    spec: _JobSpec = _JobSpec()


class _Spec(KubeStruct, frozen=True):
    template: Pod | None = None
    job_template: _JobTemplate = _JobTemplate()


class _Status(KubeStruct, frozen=True):
    conditions: tuple[Condition, ...] = ()


class _Controller(KubeStruct, frozen=True):
    """An object of any kind in `_CONTROLLERS`."""

    metadata: Meta = Meta()
    spec: _Spec = _Spec()
    status: _Status = _Status()

    @property
    def finished(self) -> bool:
        ends = (each for each in self.status.conditions if each.type in ("Complete", "Failed"))
        return any(each.status == "True" for each in ends)


# Kind, namespace and name.
_Key = tuple[str, str, str]


async def find(
    client: Client,
    old: Mapping[str, Policy],
    new: Mapping[str, Policy],
    nodes: Iterable[tuple[GpuNode, Mapping[str, str]]],
) -> tuple[tuple[WorkloadLoss, ...], tuple[str, ...]]:
    """Returns the losses, and the kinds that are unchecked because the user may not list them."""
    if all(name in old and old[name].spec == policy.spec for name, policy in new.items()):
        return (), ()
    before, after = list(old.values()), list({**old, **new}.values())
    pairs, unchecked = list(_node_pairs(before, after, nodes)), []
    try:
        pairs += _pool_pairs(before, after, await client.list(kinds.GPU_POOL, GpuPool))
    except Forbidden:
        unchecked.append(kinds.GPU_POOL.plural)
    if all(was == will_be for was, will_be in pairs):
        return (), tuple(unchecked)
    workloads, forbidden = await _workloads(client)
    comparison, found = Comparison(pairs), []
    for (kind, namespace, name), workload in sorted(workloads.items()):
        if loss := comparison.loss(workload):
            devices = {r: count for r, count in workload.requests.items() if is_gpu(r)}
            found.append(WorkloadLoss(kind, namespace, name, devices, loss.nodes, loss.remaining))
    return tuple(found), (*unchecked, *forbidden)


def _node_pairs(
    before: Sequence[Policy],
    after: Sequence[Policy],
    nodes: Iterable[tuple[GpuNode, Mapping[str, str]]],
) -> Iterator[tuple[NodeInfo, NodeInfo]]:
    for node, labels in sorted(nodes, key=lambda each: each[0].metadata.name):
        reported = NodeInfo(
            name=node.metadata.name, free=node.status.resources, labels=dict(labels)
        )
        old, new = select_policy(before, labels).policy, select_policy(after, labels).policy
        was = _idle_node_under(old, node, reported) or replace(reported, labels={})
        will_be = None if new.spec == old.spec else _idle_node_under(new, node, reported)
        yield with_node_labels(was, will_be or was, labels)


def _idle_node_under(policy: Policy, node: GpuNode, reported: NodeInfo) -> NodeInfo | None:
    """Returns the node as it would be under a policy with no pods on it.

    The result is None if the node would refuse the policy, or if its report is invalid.
    """
    if not policy.error:
        with suppress(Exception):
            hardware, on_demand = hardware_of(node.status), node.spec.on_demand
            return idle_node(reported.name, hardware, policy.spec, reported.labels, on_demand)
    return None


def _pool_pairs(
    before: Sequence[Policy], after: Sequence[Policy], pools: Sequence[GpuPool]
) -> Iterator[tuple[NodeInfo, NodeInfo]]:
    old, new = (scale_up_options(pools, policies, (), time.time()) for policies in (before, after))
    return ((a.template.node, b.template.node) for a, b in zip(old, new, strict=True))


async def _workloads(client: Client) -> tuple[dict[_Key, PodInfo], list[str]]:
    """Returns a pod of each workload, and the kinds that the user may not list.

    Pods of other controllers, such as an operator's, are keyed by their owner.
    """
    found: dict[_Key, PodInfo] = {}
    listed: set[_Key] = set()
    forbidden = []
    for kind in _CONTROLLERS:
        try:
            controllers = await client.list(kind, _Controller)
        except Forbidden:
            forbidden.append(kind.plural)
            continue
        for each in controllers:
            meta = each.metadata
            key = kind.kind, meta.namespace, meta.name
            if not (each.finished or meta.deletion_timestamp or _owner(meta) in listed):
                found[key] = _workload(each.spec.template or each.spec.job_template.spec.template)
            listed.add(key)
    try:
        pods = await client.list(kinds.POD, Pod)
    except Forbidden:
        return found, [*forbidden, kinds.POD.plural]
    for pod in pods:
        meta, owner = pod.metadata, _owner(pod.metadata)
        if (
            pod.consumes_resources
            and pod.asks_for_gpus
            and not meta.deletion_timestamp
            and owner not in listed
        ):
            key = owner or (kinds.POD.kind, meta.namespace, meta.name)
            found[key] = pod_info(pod) if owner else _workload(pod)
    return found, forbidden


def _owner(meta: Meta) -> _Key | None:
    """Returns an object's owner, with a ReplicaSet replaced by the Deployment it is named after."""
    if not meta.owner_references:
        return None
    owner, suffix = meta.owner_references[0], f"-{meta.labels.get('pod-template-hash')}"
    if owner.kind == "ReplicaSet" and owner.name.endswith(suffix):
        return kinds.DEPLOYMENT.kind, meta.namespace, owner.name.removesuffix(suffix)
    return owner.kind, meta.namespace, owner.name


def _workload(pod: Pod) -> PodInfo:
    """Returns the planner's view of a pod. One with a `nodeName` can lose only that node."""
    if node := pod.spec.node_name:
        there = Requirement(NODE_NAME, "In", (node,))
        return replace(pod_info(pod), node_selector={}, node_affinity=((there,),))
    return pod_info(pod)
