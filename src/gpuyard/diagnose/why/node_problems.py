"""A node as it would be with its troubles over, and what those troubles are."""

from collections import Counter
from contextlib import suppress

from msgspec.structs import replace

from gpuyard.api import gpunode, names
from gpuyard.api.disruption import REBOOT_TAINT, UPGRADE_TAINT
from gpuyard.api.driver import DRIVER_ROLLOUT
from gpuyard.api.gpunode import OTHER_PLUGIN, QUARANTINED, GpuNodeStatus, GpuStatus
from gpuyard.api.policy import PolicySpec
from gpuyard.diagnose import gpunodes
from gpuyard.diagnose.gpunodes import NodeReport
from gpuyard.diagnose.why.answer import Answer
from gpuyard.errors import GpuyardError
from gpuyard.kube import objects
from gpuyard.kube.pod_detail import DetailedStatus, PodDetail
from gpuyard.model.devices import advertised_devices
from gpuyard.model.pods import PodInfo
from gpuyard.model.policy import layout_name
from gpuyard.model.quantity import amounts
from gpuyard.model.report import hardware_of
from gpuyard.model.resources import is_gpu
from gpuyard.planner.node.predict import predict_devices

_READY = (objects.Condition(type="Ready", status="True"),)
_DOWN = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
_KEPT_OUT = ("Excluded", "GpuPassedThrough")


def assume_healthy(node: NodeReport, spec: PolicySpec, pod: PodInfo) -> NodeReport:
    """Up, with a driver and an agent, every GPU sound, and its layout in place."""
    if not node.status.gpus or not worst_problem(node):
        return node
    status = replace(node.status, gpus=tuple(map(_sound, node.status.gpus)))
    real = node.node
    devices = Counter({r: n for r, n in amounts(real.status.allocatable).items() if is_gpu(r)})
    devices |= _devices(node, status, spec, pod)
    passing = (*_DOWN, UPGRADE_TAINT, REBOOT_TAINT)
    up = replace(
        real,
        spec=objects.NodeSpec(
            taints=tuple(each for each in real.spec.taints if each.key not in passing),
            unschedulable=real.spec.unschedulable,
        ),
        status=replace(
            real.status,
            allocatable=real.status.allocatable | {r: str(n) for r, n in devices.items()},
            conditions=_READY,
        ),
    )
    agent = PodDetail(status=DetailedStatus(conditions=_READY))
    at_work = replace(node.spec, release_driver=False, maintenance=False)
    return NodeReport(node=up, agent=agent, spec=at_work, status=status)


def _sound(gpu: GpuStatus) -> GpuStatus:
    return gpu if gpu.reason in _KEPT_OUT else replace(gpu, state="Ready", withheld={})


def _devices(
    node: NodeReport, status: GpuNodeStatus, spec: PolicySpec, pod: PodInfo
) -> Counter[str]:
    hardware, labels = hardware_of(status), node.node.metadata.labels
    offered = advertised_devices(hardware, spec)
    with suppress(GpuyardError):
        offered = predict_devices(hardware, spec, labels)
    unknown = sum(not gpu.uuid and gpu.reason not in _KEPT_OUT for gpu in status.gpus)
    found = Counter(offered.allocatable) + Counter({names.GPU_RESOURCE: unknown})
    if unknown and (layout_name(spec, labels) or spec.sharing):
        # With no driver there is no telling what these cards will give.
        found |= Counter({r: n for r, n in pod.requests.items() if is_gpu(r)})
    return found


def worst_problem(node: NodeReport) -> Answer | None:
    """The gravest thing that keeps some of the node's GPUs from pods."""
    return _of_node(node) or _of_layout(node) or _of_gpus(node) or _of_agent(node)


def _of_node(node: NodeReport) -> Answer | None:
    name, driver = node.name, node.failing(gpunode.DRIVER_READY)
    if node.spec.maintenance:
        cause = f"Node {name} would serve it. {gpunodes.IN_MAINTENANCE}"
        return Answer(gpunodes.MAINTENANCE, cause, gpunodes.end_maintenance(name))
    if node.down:
        cause = f"Node {name} has GPUs for it, but is not Ready."
        return Answer("NodeDown", cause, f"See `kubectl describe node {name}`.")
    if not (node.agent and node.agent.runs):
        return _of_agent(node)
    if driver and driver.reason == OTHER_PLUGIN:
        cause = f"Node {name} has GPUs for it, which another device plugin does not offer."
        return Answer(OTHER_PLUGIN, cause, driver.message)
    if rollout := node.failing(DRIVER_ROLLOUT) or (driver if node.spec.release_driver else None):
        cause = f"Node {name} has GPUs for it, and its driver is being changed. {rollout.message}"
        return Answer(
            "DriverInProgress", cause, f"Wait, and follow it with `gpuyard status {name}`."
        )
    if driver:
        cause = f"Node {name} has GPUs for it, but no driver that can use them."
        return Answer("DriverNotReady", cause, driver.message)
    return None


def _of_layout(node: NodeReport) -> Answer | None:
    layout, ready = node.status.layout, node.failing(gpunode.READY)
    watch = f"`gpuyard status {node.name}`"
    if layout and layout.state in ("pending", "rebooting"):
        cause = f"Node {node.name} is changing to the layout {layout.name}. {layout.message}"
        fix = "Wait, or end the pods in the way." if layout.blocked_by else f"Wait; see {watch}."
        return Answer("LayoutInProgress", cause.rstrip(), fix)
    if ready and ready.reason == "Changing":
        cause = f"Node {node.name} is changing what it offers. {ready.message}"
        return Answer("LayoutInProgress", cause, f"Wait; see {watch}.")
    return None


def _of_gpus(node: NodeReport) -> Answer | None:
    out = [g for g in node.status.gpus if g.state != "Ready" and g.reason not in _KEPT_OUT]
    # One that no pod holds would be of use at once.
    for gpu in sorted(out, key=lambda each: bool(node.holders(each))):
        name = f"{gpunodes.gpu_name(gpu)} of {node.name}"
        if gpu.reason == QUARANTINED and (order := node.spec.quarantine.get(gpu.uuid)):
            why = f": {order.reason.rstrip('.')}" if order.reason else ""
            return Answer(
                QUARANTINED,
                f"{name} would serve it, but {order.by} quarantined it{why}.",
                f"If it may return: `gpuyard gpu release {node.name} {gpu.index}`.",
            )
        if gpu.state == "Waiting":
            return Answer("GpuWaiting", f"{name} is not offered yet. {gpu.message}", "Wait.")
        return Answer("GpuFault", f"{name} would serve it, but is out of service.", gpu.message)
    for gpu in node.status.gpus:
        for reason in gpu.withheld.values():
            cause = f"A slice of {gpunodes.gpu_name(gpu)} of {node.name} is withheld: {reason}."
            fix = f"It returns once it has passed a test; see `gpuyard status {node.name}`."
            return Answer("GpuFault" if gpu.fault else "GpuWaiting", cause, fix)
    layout = node.status.layout
    if layout and layout.state == "failed":
        cause = f"The layout {layout.name} would serve it on {node.name}, but has failed."
        return Answer("LayoutFailed", cause, layout.message)
    return None


def _of_agent(node: NodeReport) -> Answer | None:
    ready = node.failing(gpunode.READY)
    if not (node.stale or ready):
        return None
    why = f"{node.stale}." if node.stale or not ready else f"they are not offered. {ready.message}"
    return Answer("AgentNotReady", f"Node {node.name} has GPUs for it, but {why}", node.agent_fix)
