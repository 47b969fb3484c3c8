"""What to do about a rule that keeps a pod off some nodes, be they there or yet to be bought."""

import difflib
from collections.abc import Sequence

from msgspec.structs import replace

from gpuyard.api import names
from gpuyard.diagnose.why.answer import Answer
from gpuyard.model.pods import PodInfo, Taint
from gpuyard.model.quantity import CPU, PODS
from gpuyard.model.resources import is_gpu
from gpuyard.planner.scheduling import NodeInfo, Reason, check
from gpuyard.runtime.text import join_truncated

NO_SUCH_RESOURCE = "NoSuchResource"
_FIXES = {
    Reason.GATED: "Whatever set the gate, such as a queue, has to remove it.",
    Reason.AFFINITY: "Loosen the pod's node affinity, or label a GPU node to meet it.",
    Reason.CORDONED: "Uncordon it with `kubectl uncordon` once its maintenance is over.",
    Reason.NOT_OFFERED: "Ask only for resources that one node has together.",
    Reason.LIMIT_ONE: "Ask for 1 in each container, or take limitOne out of the GpuPolicy.",
    Reason.DRAINING: "Wait for those pods, or end them. `gpuyard status` names them.",
}


def fix(work: PodInfo, reason: Reason, hosts: Sequence[NodeInfo] = ()) -> str:
    """`hosts` are those on which the pod meets that obstacle."""
    if hosts and reason == Reason.TAINT:
        return _taint_fix(work, hosts[0])
    if hosts and reason == Reason.SELECTOR:
        return _selector_fix(work, hosts)
    if reason == Reason.INSUFFICIENT:
        return _room_fix(work, hosts)
    return _FIXES.get(reason, "See `gpuyard status`.")


def no_controller(otherwise: str) -> Answer:
    return Answer(
        "ControllerDown",
        f"{otherwise}, but gpuyard's controller is not running.",
        f"See `kubectl -n {names.NAMESPACE} describe deployment {names.CONTROLLER}`.",
    )


def missing(work: PodInfo, hosts: Sequence[NodeInfo]) -> Answer | None:
    """A resource that no node has. One with a misspelt domain is not even known for a GPU."""
    boards = [board for host in hosts for board in host.on_demand_gpus]
    known = {resource for host in hosts for resource in host.free}
    known |= {shape for board in boards for shape in board.geometry.device_types}
    known |= {piece.device_type.resource for board in boards for piece in board.partitions}
    excused = {names.GPU_RESOURCE} if boards else set()  # The planner has more to say of that.
    for resource in sorted(r for r in work.requests.keys() - known - excused if "/" in r):
        devices = sorted(filter(is_gpu, known))
        near = difflib.get_close_matches(resource, devices, 1, 0 if is_gpu(resource) else 0.6)
        fix = "Check the name, and `gpuyard status` for the nodes that should have it."
        if near:
            others = join_truncated([each for each in devices if each != near[0]])
            fix = f"The nearest name is {near[0]}{f'; nodes also have {others}' if others else ''}."
        return Answer(NO_SUCH_RESOURCE, f"No node offers {resource}.", fix)
    return None


def untolerated(work: PodInfo, host: NodeInfo) -> Taint:
    return next(t for t in host.taints if not _tolerated(work, replace(host, taints=(t,))))


def _taint_fix(work: PodInfo, host: NodeInfo) -> str:
    taint = untolerated(work, host)
    if taint.key.startswith("node.kubernetes.io/"):
        return f"That marks trouble with the node: see `kubectl describe node {host.name}`."
    if taint.key in (names.STARTUP_TAINT, names.LEAVING_TAINT):
        return "gpuyard sets that while a pool's node comes or goes. See `gpuyard doctor`."
    match = f'value: "{taint.value}"' if taint.value else "operator: Exists"
    return f"Add to its tolerations: {{key: {taint.key}, {match}, effect: {taint.effect}}}"


def _tolerated(work: PodInfo, host: NodeInfo) -> bool:
    found = check(work, host)
    return not found or found.reason != Reason.TAINT


def _selector_fix(work: PodInfo, hosts: Sequence[NodeInfo]) -> str:
    for key, value in work.node_selector.items():
        values = sorted({host.labels[key] for host in hosts if key in host.labels})
        if not values:
            return f"No node with such GPUs has the label {key}. Correct the nodeSelector."
        if value not in values:
            return (
                "Correct the nodeSelector: nodes with such GPUs have "
                f"{key}={join_truncated(values)}."
            )
    return "No node with such GPUs has all of those labels. Loosen the nodeSelector."


def _room_fix(work: PodInfo, hosts: Sequence[NodeInfo]) -> str:
    for resource, asked in work.requests.items():
        most = max((host.free.get(resource, 0) for host in hosts), default=asked)
        if most < asked and resource != PODS and not is_gpu(resource):
            return (
                f"It asks for {_amount(resource, asked)}, and the most free beside such GPUs is "
                f"{_amount(resource, max(most, 0))}. Ask for less, or move other pods away."
            )
    return "Ask for less, or move pods that need no GPU off the GPU nodes."


def _amount(resource: str, amount: int) -> str:
    if resource == CPU:
        return f"{amount / 1000:g} CPU"
    return f"{amount / 2**30:.1f} GiB" if resource == "memory" else f"{amount} {resource}"
