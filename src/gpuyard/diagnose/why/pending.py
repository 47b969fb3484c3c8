"""A pod that has no node. Every verdict on whether it fits is the placement planner's."""

from collections.abc import Sequence

from msgspec.structs import replace

from gpuyard.api import gpunode, names
from gpuyard.diagnose.cluster_view import ClusterView
from gpuyard.diagnose.gpunodes import NodeReport
from gpuyard.diagnose.why import fixes, node_problems, scale_up
from gpuyard.diagnose.why.answer import Answer, describe, schedulers_word
from gpuyard.kube.pod_detail import PodDetail
from gpuyard.model.isolation import isolate
from gpuyard.model.pods import PodInfo
from gpuyard.model.resources import is_gpu
from gpuyard.planner.scheduling import FitError, NodeInfo, Reason, ScheduleResult, check, plan
from gpuyard.runtime.text import join_truncated
from gpuyard.snapshot.pods import node_info, pod_info


def explain(pod: PodDetail, scene: ClusterView) -> Answer:
    """A node whose report makes the planner raise is left out, as the controller leaves it out."""
    answer, failed = isolate(lambda nodes: _explain(pod, replace(scene, nodes=nodes)), scene.nodes)
    if not failed:
        return answer
    left_out = join_truncated([node.name for node, _ in failed], 3)
    note = f"This leaves out {left_out}, whose GpuNode cannot be used: {failed[0][1]!r:.200}."
    return replace(answer, cause=f"{answer.cause} {note}")


def _explain(pod: PodDetail, scene: ClusterView) -> Answer:
    work, hosts = pod_info(pod), [scene.host(node) for node in scene.nodes]
    if work.scheduling_gates:
        cause = f"It has the scheduling gate {work.scheduling_gates[0]}."
        return Answer(Reason.GATED, cause, fixes.fix(work, Reason.GATED))
    actual = _plan(work, hosts, scene)
    if expected := actual.expected.get(work.key):
        return _fits(pod, next(node for node in scene.nodes if node.name == expected), scene)
    obstacle = actual.unschedulable.get(work.key)
    here = _unplaced(pod, work, obstacle, scene)
    return scale_up.explain(pod, hosts, here, scene) if scene.pools else here


def _unplaced(
    pod: PodDetail, work: PodInfo, obstacle: FitError | None, scene: ClusterView
) -> Answer:
    """If the pod would fit were every node sound, the cause is what ails that node."""
    if obstacle and obstacle.reason == Reason.DRAINING:
        return Answer(obstacle.reason, obstacle.message, fixes.fix(work, obstacle.reason))
    nodes = [node_problems.assume_healthy(node, scene.policy(node), work) for node in scene.nodes]
    hosts = [scene.host(node) for node in nodes]
    if missing := fixes.missing(work, hosts):
        fix = missing.fix + _mig_hint(work, scene)
        return replace(missing, cause=missing.cause + _hint(scene), fix=fix)
    if not obstacle:
        return Answer("NotAboutGpus", f"It asks for no GPU. {schedulers_word(pod)}", describe(pod))
    for real, host in zip(scene.nodes, hosts, strict=True):
        trouble = node_problems.worst_problem(real) if real.status.gpus else None
        if trouble and not check(work, host) and check(work, scene.host(real)):
            return trouble
    obstacle = _plan(work, hosts, scene).unschedulable.get(work.key, obstacle)
    near = [
        (node, host)
        for node, host in zip(nodes, hosts, strict=True)
        if _meets(work, host, obstacle)
    ]
    return _blocked(work, obstacle, near, scene)


def _plan(work: PodInfo, hosts: Sequence[NodeInfo], scene: ClusterView) -> ScheduleResult:
    """Where GPUs are cut on demand, the other waiting pods count, as they do for the controller."""
    rivals = scene.pods.get("", ()) if any(host.on_demand_gpus for host in hosts) else ()
    others = [
        pod_info(pod)
        for pod in rivals
        if pod.key != work.key and not pod.metadata.deletion_timestamp
    ]
    return plan([work, *others], hosts, scene.now)


def _meets(work: PodInfo, host: NodeInfo, obstacle: FitError) -> bool:
    found = check(work, host)
    return found.reason == obstacle.reason if found else obstacle.reason == Reason.NO_ROOM


def _fits(pod: PodDetail, report: NodeReport, scene: ClusterView) -> Answer:
    node, layout = report.name, report.status.layout
    as_offered = node_info(report.node, scene.pods.get(node, ()))
    if not check(pod_info(pod), as_offered):
        cause = f"Node {node} has its GPUs free, so something else holds it. {schedulers_word(pod)}"
        return Answer("NotAboutGpus", cause, describe(pod))
    if refused := report.failing(gpunode.POLICY_APPLIED):
        cause = f"No GPU of {node} is cut while its policy is refused. {refused.message}"
        return Answer("PolicyRefused", cause, "Correct the policy and apply it again.")
    if layout and layout.state == "failed":
        return Answer("LayoutFailed", f"Cutting a GPU of {node} for it has failed.", layout.message)
    if scene.controller_ready:
        return Answer("Slicing", f"A GPU of {node} is being cut for it.", "Wait a few seconds.")
    return fixes.no_controller(f"A GPU of {node} could be cut for it")


def _hint(scene: ClusterView) -> str:
    """What may have been meant to provide it."""
    for node in scene.nodes:
        if (layout := node.status.layout) and layout.state == "failed":
            return f" The layout {layout.name} has failed on {node.name}: {layout.message}"
        if refused := node.failing(gpunode.POLICY_APPLIED):
            return f" On {node.name}: {refused.message}"
        if node.unreported:
            return f" Node {node.name} has not reported its GPUs yet."
    return ""


def _mig_hint(work: PodInfo, scene: ClusterView) -> str:
    cut = [node.name for node in scene.nodes if any(gpu.mig == "on" for gpu in node.status.gpus)]
    if not (cut and names.GPU_RESOURCE in work.requests):
        return ""
    return (
        f" MIG is on at {join_truncated(cut, 3)}: the layout all-disabled makes cards whole "
        "again, and the "
        f"strategy single offers equal slices as {names.GPU_RESOURCE}."
    )


def _blocked(
    work: PodInfo,
    obstacle: FitError,
    near: Sequence[tuple[NodeReport, NodeInfo]],
    scene: ClusterView,
) -> Answer:
    """`near` are the nodes on which the pod meets that obstacle."""
    reason, cause, hosts = obstacle.reason, obstacle.message, [host for _, host in near]
    if reason == Reason.NEEDS_RESET:
        # The planner ends this one with its advice.
        cause, _, fix = cause.rpartition(". ")
        return Answer(reason, f"{cause}.", fix)
    if near and reason == Reason.NO_ROOM:
        return _no_room(work, [node for node, _ in near], scene)
    if near and reason == Reason.TAINT:
        taint = fixes.untolerated(work, hosts[0])
        cause = f"Node {hosts[0].name} has the taint {taint}, which the pod does not tolerate."
    if reason == Reason.INSUFFICIENT:
        cause = f"It is not GPUs that it waits for. {cause}"
    return Answer(reason, cause, fixes.fix(work, reason, hosts))


def _no_room(work: PodInfo, nodes: Sequence[NodeReport], scene: ClusterView) -> Answer:
    devices = {resource: n for resource, n in work.requests.items() if is_gpu(resource)}
    asked = " and ".join(f"{count} {resource}" for resource, count in devices.items())
    emptied = {node.name: scene.host(node, empty=True) for node in nodes}
    large = [name for name, host in emptied.items() if not check(work, host)]
    if not large:
        fixed = [host for host in emptied.values() if not host.on_demand_gpus]
        most = max((host.free.get(r, 0) for host in fixed for r in devices), default=0)
        limit = f" The most is {most}." if len(devices) == 1 and len(fixed) == len(nodes) else ""
        return Answer(
            "TooMany",
            f"It asks for {asked}, which is more than any node open to it has.{limit}",
            "A pod's GPUs all come from one node: ask for fewer, or add a larger node.",
        )
    holders = [
        pod.key
        for name in large
        for pod in scene.pods.get(name, ())
        # Where cards are cut on demand, a slice of any shape is in the way.
        if pod.asks_for_gpus
        and (emptied[name].on_demand_gpus or devices.keys() & pod.requests().keys())
    ]
    by = join_truncated(sorted(holders)) or "pods that have waited longer"
    return Answer(
        "AllTaken",
        f"It asks for {asked}, and too many of those on {join_truncated(large, 3)} are taken, by "
        f"{by}.",
        "Wait, end one of them, or add a node. `gpuyard top` shows which are idle.",
    )
