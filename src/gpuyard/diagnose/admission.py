"""Classifies why kubelet refused a GPU pod, from the pod's status."""

from typing import NamedTuple

from gpuyard.kube.pod_detail import PodDetail

TIME_SLICING = "TimeSlicingRefused"
TOPOLOGY = "TopologyAffinityError"


class Refusal(NamedTuple):
    """A kind of refusal: its CamelCase reason, its cause and the next step."""

    reason: str
    cause: str
    next_step: str


_NONE_FREE = Refusal(
    "NoFreeDevices",
    "Kubelet had too few free GPUs, since one was withdrawn or taken while the pod was on its "
    "way, or the pod set nodeName and bypassed the scheduler.",
    "Use a nodeSelector in place of nodeName, and see `gpuyard status` for withdrawn GPUs.",
)
_WITHDRAWN = Refusal(
    "DeviceWithdrawn",
    "The pod's GPU was out of service when kubelet admitted the pod, or admitted it again after a "
    "restart.",
    "`gpuyard status` shows the GPUs that are withdrawn now, and the node's Events earlier ones.",
)
_NONE_HEALTHY = Refusal(
    "NoHealthyDevices",
    "Kubelet had no healthy GPU, as after a reboot, a restart of kubelet or a killed agent.",
    "Drain a node before a reboot. If there was none, look for restarts of kubelet and the agent.",
)
_TOPOLOGY = Refusal(
    TOPOLOGY,
    "Kubelet's topology manager found no NUMA placement for the pod's GPUs, CPUs and memory.",
    "Ask for no more than one NUMA node has, or relax kubelet's topologyManagerPolicy.",
)
_OTHER = Refusal(
    "AdmissionFailed",
    "Kubelet could not allocate the pod's devices.",
    "`gpuyard why POD` shows kubelet's message.",
)
# Kubelet gives all of these the same reason, so only its message tells them apart. That message
# quotes the agent's own error where Allocate failed.
_BY_MESSAGE = {
    " is time-sliced": Refusal(
        TIME_SLICING,
        "A container asked for several replicas of a time-sliced resource that has limitOne.",
        "Ask for 1 in each container, or take limitOne out of the GpuPolicy.",
    ),
    "no healthy devices present": _NONE_HEALTHY,
    "cannot allocate unregistered device": _NONE_HEALTHY,
    "code = Unavailable": _NONE_HEALTHY,
    "previously allocated devices are no longer healthy": _WITHDRAWN,
    "is no longer on offer": _WITHDRAWN,
    "requested number of devices unavailable": _NONE_FREE,
    "kubelet chose": _NONE_FREE,
}


def refusal(pod: PodDetail) -> Refusal | None:
    """Returns the kind of refusal, or None unless kubelet refused a GPU pod over its devices."""
    reason, message = pod.status.reason, pod.status.message
    if not pod.asks_for_gpus:
        return None
    if reason == TOPOLOGY:
        return _TOPOLOGY
    if reason.startswith("OutOfnvidia.com/"):
        return _NONE_FREE
    if reason != "UnexpectedAdmissionError":
        return None
    return next((each for words, each in _BY_MESSAGE.items() if words in message), _OTHER)
