"""A pod that no node will take, in a cluster with pools. Every verdict is the scaler's own."""

from collections.abc import Sequence

from msgspec.structs import replace

from gpuyard.api import names
from gpuyard.diagnose.cluster_view import ClusterView
from gpuyard.diagnose.why import fixes
from gpuyard.diagnose.why.answer import Answer, describe, schedulers_word
from gpuyard.kube.pod_detail import PodDetail
from gpuyard.model.pods import PodInfo
from gpuyard.planner.scaleup import NodeGroupOption, NoScaleUpReason, plan_scale_up
from gpuyard.planner.scaleup.plan import NO_POOL, POOL_FULL
from gpuyard.planner.scheduling import NodeInfo, Reason, check
from gpuyard.snapshot import own_pods, pools
from gpuyard.snapshot.pods import pod_info

_FIXES = {
    POOL_FULL: "Wait for a pod to end, or raise the max.",
    pools.BACKED_OFF: "Wait, or add a pool of another type or zone to fall back on.",
    pools.STOPPED: "`kubectl describe gpupool` has the Events of those boots.",
    own_pods.IMAGE_BROKEN: own_pods.ROLL_BACK,
    pools.LEFT_TO_AUTOSCALER: "Its Events on the pod, and its log, say whether it adds a node.",
}
_SEE_STATUS = "See `gpuyard status`."
_UNWORTHY = (
    "A pool's node would do, but none is bought for a pod that the scheduler has not marked "
    "unschedulable, that waits for a volume claim or a preemption, that belongs to a DaemonSet, or "
    "that has a very low priority."
)
# These say only that the pod is not meant for the nodes that are there.
_ELSEWHERE = {fixes.NO_SUCH_RESOURCE, "TooMany", *Reason} - {Reason.CORDONED}


def explain(pod: PodDetail, hosts: Sequence[NodeInfo], here: Answer, scene: ClusterView) -> Answer:
    """`here` is why none of `hosts` takes it."""
    work = pod_info(pod)
    futures = [source.template.node for source in scene.sources]
    nowhere = fixes.missing(work, [*hosts, *futures])
    if not pod.asks_for_gpus:
        return nowhere or here
    rivals = [p for p in scene.pods.get("", ()) if p.key != pod.key and pools.is_worth_a_node(p)]
    pods = [work, *map(pod_info, rivals)]
    hosts = [
        own_pods.as_if_served(host, node.node, node.status, scene.pods.get(node.name, ()))
        for host, node in zip(hosts, scene.nodes, strict=True)
    ]
    purchase = plan_scale_up(pods, hosts, scene.sources, scene.now)
    if hindrance := purchase.unschedulable.get(work.key):
        if hindrance.reason == NO_POOL:
            return _no_pool(work, hindrance, here, nowhere, scene)
        return _held_back(hindrance, here)
    if work.key not in purchase.upcoming:
        return here
    if not pools.is_worth_a_node(pod):
        return Answer("BuysNoNode", f"{_UNWORTHY} {schedulers_word(pod)}", describe(pod))
    ordered = [replace(source, headroom=0) for source in scene.sources]
    if coming := plan_scale_up(pods, hosts, ordered, scene.now).upcoming.get(work.key):
        return _arriving(coming[0], scene)
    pool = purchase.upcoming[work.key][0]
    if not scene.controller_ready:
        return fixes.no_controller(f"A node of pool {pool} could be bought for it")
    fix = "Wait a few seconds. If nothing is ordered, the pod's Events say why."
    return Answer("Buying", f"A node of pool {pool} is about to be ordered for it.", fix)


def _arriving(name: str, scene: ClusterView) -> Answer:
    pool = next(each for each in scene.pools if each.metadata.name == name)
    cause = f"A node of pool {name} is on its way."
    if scene.broken_image:
        cause += f" It will get no agent. {scene.broken_image}"
        return Answer(own_pods.IMAGE_BROKEN, cause, own_pods.ROLL_BACK)
    for node in scene.nodes:
        starting = any(taint.key == names.STARTUP_TAINT for taint in node.node.spec.taints)
        if starting and node.node.metadata.labels.get(names.POOL_LABEL) == name:
            cause += f" {node.name} has joined, and waits for its GPUs."
            break
    if pool.status.failed_boots:
        cause += f" The one before it got no GPUs: {pool.status.boot_failure}"
    limit = f" It is replaced if its GPUs take over {pool.spec.boot_timeout}."
    fix = f"Wait, and follow it with `gpuyard status`.{limit * (pool.spec.scaler == 'gpuyard')}"
    return Answer("NodeArriving", cause, fix)


def _held_back(hindrance: NoScaleUpReason, here: Answer) -> Answer:
    """A pool's node would do. A node that ails comes first, since it is paid for already."""
    fix = _FIXES.get(hindrance.reason, _SEE_STATUS)
    if here.reason in _ELSEWHERE:
        return Answer(hindrance.reason, hindrance.message, fix)
    cause = f"{here.cause} {hindrance.message}"
    if here.reason == "AllTaken":
        return Answer(hindrance.reason, cause, fix)
    return replace(here, cause=cause)


def _no_pool(
    work: PodInfo,
    hindrance: NoScaleUpReason,
    here: Answer,
    nowhere: Answer | None,
    scene: ClusterView,
) -> Answer:
    """`nowhere` is the answer if neither a node nor a pool has a resource that it asks for."""
    cause = f"No pool's new node would take it. {hindrance.message}"
    if here.reason != fixes.NO_SUCH_RESOURCE:
        return replace(here, cause=f"{here.cause} {cause}")
    if nowhere:
        # A pool whose offer is not known may well be the one that has it.
        unknown = next(
            (s.blocked for s in scene.sources if s.blocked and not s.template.devices), None
        )
        if unknown:
            return _held_back(unknown, here)
        return replace(nowhere, cause=f"{here.cause} {cause}")
    return Answer(NO_POOL, cause, _pool_fix(work, scene.sources))


def _pool_fix(work: PodInfo, sources: Sequence[NodeGroupOption]) -> str:
    for source in sources:
        host = source.template.node
        if (obstacle := check(work, host)) and obstacle.reason != Reason.NOT_OFFERED:
            if obstacle.reason == Reason.NO_ROOM:
                return "A pod's GPUs all come from one node: ask for fewer, or add a larger pool."
            return fixes.fix(work, obstacle.reason, [host])
    return "Ask only for resources that one pool's nodes have together, or add a pool."
