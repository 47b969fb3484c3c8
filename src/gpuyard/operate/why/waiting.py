"""A pod that has no node. Every verdict on whether it fits is the placement planner's."""

import difflib
from collections.abc import Sequence

from msgspec.structs import replace

from gpuyard.api import gpunode, names
from gpuyard.kube.workloads import host_of, requests, workload_of
from gpuyard.model.quantity import CPU, PODS
from gpuyard.model.words import some
from gpuyard.model.workload import Workload, is_device
from gpuyard.operate.fleet import NodeReport
from gpuyard.operate.pods import Pod
from gpuyard.operate.scene import Scene
from gpuyard.operate.why import mending
from gpuyard.operate.why.answer import Answer, sentence
from gpuyard.planner.placement import Host, Obstacle, Plan, Reason, check, plan

_FIXES = {
    Reason.GATED: "Whatever set the gate, such as a queue, has to remove it.",
    Reason.AFFINITY: "Loosen the pod's node affinity, or label a GPU node to meet it.",
    Reason.CORDONED: "Uncordon it with `kubectl uncordon` once its maintenance is over.",
    Reason.NOT_OFFERED: "Ask only for resources that one node has together.",
    Reason.DRAINING: "Wait for those pods, or end them. `gpuyard status` names them.",
}


def explain(pod: Pod, scene: Scene) -> Answer:
    """If the pod would fit were every node sound, the cause is what ails that node."""
    work, hosts = workload_of(pod), [scene.host(node) for node in scene.nodes]
    if work.gates:
        cause = f"It has the scheduling gate {work.gates[0]}."
        return Answer(Reason.GATED, cause, _FIXES[Reason.GATED])
    actual = _plan(work, hosts, scene)
    if expected := actual.expected.get(work.key):
        return _fits(pod, next(node for node in scene.nodes if node.name == expected), scene)
    if (obstacle := actual.unhelped.get(work.key)) and obstacle.reason == Reason.DRAINING:
        return Answer(obstacle.reason, obstacle.message, _FIXES[obstacle.reason])

    nodes = [mending.mended(node, scene.policy(node), work) for node in scene.nodes]
    hosts = [scene.host(node) for node in nodes]
    if missing := _missing(work, hosts, scene):
        return missing
    if not obstacle:
        return Answer("NotAboutGpus", f"It asks for no GPU. {schedulers_word(pod)}", _describe(pod))
    for real, host in zip(scene.nodes, hosts, strict=True):
        trouble = mending.trouble(real) if real.status.gpus else None
        if trouble and not check(work, host) and check(work, scene.host(real)):
            return trouble
    obstacle = _plan(work, hosts, scene).unhelped.get(work.key, obstacle)
    near = [
        (node, host)
        for node, host in zip(nodes, hosts, strict=True)
        if _meets(work, host, obstacle)
    ]
    return _blocked(work, obstacle, near, scene)


def schedulers_word(pod: Pod) -> str:
    said = next((c.message for c in pod.status.conditions if c.type == "PodScheduled"), "")
    said = said.partition(" preemption:")[0].partition(" no new claims")[0]
    return (
        f"The scheduler says: {sentence(said)}" if said else "The scheduler has said nothing yet."
    )


def _describe(pod: Pod) -> str:
    return f"See `kubectl describe pod -n {pod.metadata.namespace} {pod.metadata.name}`."


def _plan(work: Workload, hosts: Sequence[Host], scene: Scene) -> Plan:
    """Where GPUs are cut on demand, the other waiting pods count, as they do for the controller."""
    rivals = scene.pods.get("", ()) if any(host.boards for host in hosts) else ()
    others = [
        workload_of(pod)
        for pod in rivals
        if pod.key != work.key and not pod.metadata.deletion_timestamp
    ]
    return plan([work, *others], hosts, scene.now)


def _meets(work: Workload, host: Host, obstacle: Obstacle) -> bool:
    found = check(work, host)
    return found.reason == obstacle.reason if found else obstacle.reason == Reason.NO_ROOM


def _fits(pod: Pod, report: NodeReport, scene: Scene) -> Answer:
    node, layout = report.name, report.status.layout
    as_offered = host_of(report.node, scene.pods.get(node, ()))
    if not check(workload_of(pod), as_offered):
        cause = f"Node {node} has its GPUs free, so something else holds it. {schedulers_word(pod)}"
        return Answer("NotAboutGpus", cause, _describe(pod))
    if refused := report.failing(gpunode.POLICY_APPLIED):
        cause = f"No GPU of {node} is cut while its policy is refused. {refused.message}"
        return Answer("PolicyRefused", cause, "Correct the policy and apply it again.")
    if layout and layout.state == "failed":
        return Answer("LayoutFailed", f"Cutting a GPU of {node} for it has failed.", layout.message)
    if scene.controller_ready:
        return Answer("Slicing", f"A GPU of {node} is being cut for it.", "Wait a few seconds.")
    return Answer(
        "ControllerDown",
        f"A GPU of {node} could be cut for it, but gpuyard's controller is not running.",
        f"See `kubectl -n {names.NAMESPACE} describe deployment {names.CONTROLLER}`.",
    )


def _missing(work: Workload, hosts: Sequence[Host], scene: Scene) -> Answer | None:
    """A resource that no node has. One with a misspelt domain is not even known for a GPU."""
    boards = [board for host in hosts for board in host.boards]
    known = {resource for host in hosts for resource in host.free}
    known |= {shape for board in boards for shape in board.geometry.shapes}
    known |= {piece.shape.resource for board in boards for piece in board.pieces}
    excused = {names.GPU_RESOURCE} if boards else set()  # The planner has more to say of that.
    for resource in sorted(r for r in work.requests.keys() - known - excused if "/" in r):
        devices = sorted(filter(is_device, known))
        near = difflib.get_close_matches(resource, devices, 1, 0 if is_device(resource) else 0.6)
        fix = "Check the name, and `gpuyard status` for the nodes that should have it."
        if near:
            others = some([each for each in devices if each != near[0]])
            fix = f"The nearest name is {near[0]}{f'; nodes also have {others}' if others else ''}."
        return Answer("NoSuchResource", f"No node offers {resource}.{_hint(scene)}", fix)
    return None


def _hint(scene: Scene) -> str:
    """What may have been meant to provide it."""
    for node in scene.nodes:
        if (layout := node.status.layout) and layout.state == "failed":
            return f" The layout {layout.name} has failed on {node.name}: {layout.message}"
        if refused := node.failing(gpunode.POLICY_APPLIED):
            return f" On {node.name}: {refused.message}"
        if node.unreported:
            return f" Node {node.name} has not reported its GPUs yet."
    return ""


def _blocked(
    work: Workload, obstacle: Obstacle, near: Sequence[tuple[NodeReport, Host]], scene: Scene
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
        return _taint(work, hosts[0])
    if near and reason == Reason.SELECTOR:
        return Answer(reason, cause, _selector_fix(work, hosts))
    if reason == Reason.INSUFFICIENT:
        return Answer(reason, f"It is not GPUs that it waits for. {cause}", _room_fix(work, hosts))
    return Answer(reason, cause, _FIXES.get(reason, "See `gpuyard status`."))


def _taint(work: Workload, host: Host) -> Answer:
    taint = next(
        each for each in host.taints if not _tolerated(work, replace(host, taints=(each,)))
    )
    cause = f"Node {host.name} has the taint {taint}, which the pod does not tolerate."
    if taint.key.startswith("node.kubernetes.io/"):
        fix = f"That marks trouble with the node: see `kubectl describe node {host.name}`."
    else:
        match = f'value: "{taint.value}"' if taint.value else "operator: Exists"
        fix = f"Add to its tolerations: {{key: {taint.key}, {match}, effect: {taint.effect}}}"
    return Answer(Reason.TAINT, cause, fix)


def _tolerated(work: Workload, host: Host) -> bool:
    found = check(work, host)
    return not found or found.reason != Reason.TAINT


def _selector_fix(work: Workload, hosts: Sequence[Host]) -> str:
    for key, value in work.selector.items():
        values = sorted({host.labels[key] for host in hosts if key in host.labels})
        if not values:
            return f"No node with such GPUs has the label {key}. Correct the nodeSelector."
        if value not in values:
            return f"Correct the nodeSelector: nodes with such GPUs have {key}={some(values)}."
    return "No node with such GPUs has all of those labels. Loosen the nodeSelector."


def _room_fix(work: Workload, hosts: Sequence[Host]) -> str:
    for resource, asked in work.requests.items():
        most = max((host.free.get(resource, 0) for host in hosts), default=asked)
        if most < asked and resource != PODS and not is_device(resource):
            return (
                f"It asks for {_amount(resource, asked)}, and the most free beside such GPUs is "
                f"{_amount(resource, max(most, 0))}. Ask for less, or move other pods away."
            )
    return "Ask for less, or move pods that need no GPU off the GPU nodes."


def _amount(resource: str, amount: int) -> str:
    if resource == CPU:
        return f"{amount / 1000:g} CPU"
    return f"{amount / 2**30:.1f} GiB" if resource == "memory" else f"{amount} {resource}"


def _no_room(work: Workload, nodes: Sequence[NodeReport], scene: Scene) -> Answer:
    devices = {resource: n for resource, n in work.requests.items() if is_device(resource)}
    asked = " and ".join(f"{count} {resource}" for resource, count in devices.items())
    emptied = {node.name: scene.host(node, empty=True) for node in nodes}
    large = [name for name, host in emptied.items() if not check(work, host)]
    if not large:
        fixed = [host for host in emptied.values() if not host.boards]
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
        if pod.asks_for_gpus and (emptied[name].boards or devices.keys() & requests(pod).keys())
    ]
    by = some(sorted(holders)) or "pods that have waited longer"
    return Answer(
        "AllTaken",
        f"It asks for {asked}, and too many of those on {some(large, 3)} are taken, by {by}.",
        "Wait, end one of them, or add a node. `gpuyard top` shows which are idle.",
    )
