"""A pod that has a node: refused by kubelet, slow to start, on a bad GPU, or just fine."""

from contextlib import suppress

from gpuyard.api import names
from gpuyard.diagnose import admission, gpunodes
from gpuyard.diagnose.gpunodes import NodeReport
from gpuyard.diagnose.pods import sign_of_unrequested_gpu
from gpuyard.diagnose.why.answer import Answer, sentence
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.errors import Forbidden
from gpuyard.kube.objects import KubeStruct
from gpuyard.kube.pod_detail import PodDetail
from gpuyard.runtime.text import join_truncated


class _Event(KubeStruct, frozen=True):
    message: str = ""
    last_timestamp: str | None = None


async def explain(client: Client, pod: PodDetail) -> Answer:
    if refusal := admission.refusal(pod):
        return await _not_admitted(client, pod, refusal)
    if sign := sign_of_unrequested_gpu(pod):
        return Answer(
            "NoGpuRequested",
            f"It {sign} but asks for no GPU, so it can land on any node and is given none.",
            f"Add `{names.GPU_RESOURCE}: 1` to the container's resources.limits.",
        )
    if pod.status.phase == "Succeeded":
        return Answer("Succeeded", f"It ran to its end on {pod.spec.node_name}.")
    held = ""
    if pod.asks_for_gpus and not pod.finished:
        # An account that is confined to a namespace still learns what the pod itself tells.
        with suppress(Forbidden):
            (node,) = await gpunodes.read(client, [pod.spec.node_name])
            if trouble := _device_trouble(pod, node):
                return trouble
            held = _held(pod, node)
    if trouble := await _own_trouble(client, pod):
        return trouble
    held = f" with {held}" if held else "" if pod.asks_for_gpus else ", and asks for no GPU"
    return Answer("Running", f"It is running on {pod.spec.node_name}{held}.")


async def _not_admitted(client: Client, pod: PodDetail, refusal: admission.Refusal) -> Answer:
    node, said = pod.spec.node_name, pod.status.message
    if refusal.reason == admission.TOPOLOGY:
        return Answer(*refusal)
    if refusal.reason == admission.TIME_SLICING:
        # Kubelet wraps the agent's words in its own and in gRPC's.
        words = said.rpartition("desc = ")[2].removesuffix(", which is unexpected")
        return Answer(
            refusal.reason,
            f"The agent on {node} refused it: {sentence(words)}",
            "Lower the limit and create the pod again, or ask for a resource that is not shared.",
        )
    again = "Kubelet never tries a pod twice: "
    if owners := pod.metadata.owner_references:
        again += f"delete this one, and see that its {owners[0].kind} has made another."
    else:
        again += "create it again, and run it from a Job or Deployment so that it is replaced."
    reboots = await _events(client, f"involvedObject.name={node},reason=Rebooted", None)
    if reboots and (reboots[-1].last_timestamp or "") >= (pod.metadata.creation_timestamp or ""):
        cause = f"The node {node} rebooted, and kubelet failed the pod before its GPUs were back."
        return Answer("AdmissionAfterReboot", cause, again)
    return Answer(
        "AdmissionFailed",
        f"Kubelet on {node} had no GPU for it at that moment, as after a reboot, a GPU fault or a "
        f"killed agent. It said: {sentence(said)}",
        again,
    )


def _device_trouble(pod: PodDetail, node: NodeReport) -> Answer | None:
    if node.down:
        fix = f"See `kubectl describe node {node.name}`."
        return Answer("NodeDown", f"Its node {node.name} is not Ready.", fix)
    for gpu in node.status.gpus:
        mine = [u for u, _ in gpunodes.devices(gpu) if pod.key in node.status.holders.get(u, ())]
        faulty = gpu.state == "Unusable" or (gpu.fault and any(u in gpu.withheld for u in mine))
        if mine and faulty:
            said = gpu.message if gpu.state == "Unusable" else f"Its slice had {gpu.fault}."
            return Answer(
                "OnWithdrawnGpu",
                f"It holds {gpunodes.gpu_name(gpu)} of {node.name}, which is out of service. "
                f"{said}",
                "Delete the pod when its work allows, so that its successor gets another GPU.",
            )
    return None


def _held(pod: PodDetail, node: NodeReport) -> str:
    return join_truncated(
        [
            f"{f'slice {name} of ' if name else ''}{gpunodes.gpu_name(gpu)}"
            for gpu in node.status.gpus
            for uuid, name in gpunodes.devices(gpu)
            if pod.key in node.status.holders.get(uuid, ())
        ]
    )


async def _own_trouble(client: Client, pod: PodDetail) -> Answer | None:
    """What has nothing to do with which GPU it got."""
    status, meta = pod.status, pod.metadata
    named = f"-n {meta.namespace} {meta.name}"
    describe = f"See `kubectl describe pod {named}`."
    # A reason of the pod's own, such as an eviction, is why its containers ended.
    for each in () if status.reason else status.init_container_statuses + status.container_statuses:
        waiting, ended = each.state.waiting, each.state.terminated
        logs = f"See `kubectl logs {named} -c {each.name}`."
        if ended and ended.exit_code:
            cause = f"Its container {each.name} ended with status {ended.exit_code}"
            said = sentence(ended.message)
            return Answer("ContainerFailed", f"{cause} ({ended.reason}). {said}".rstrip(), logs)
        if waiting and waiting.reason not in ("ContainerCreating", "PodInitializing"):
            cause = f"Its container {each.name} is in {waiting.reason}. {sentence(waiting.message)}"
            return Answer(
                "ContainerWaiting", cause.rstrip(), logs if each.restart_count else describe
            )
    if status.phase == "Running":
        return None
    if pod.finished:
        said = sentence(status.message or status.reason)
        return Answer("Failed", f"It has failed. {said}".rstrip(), describe)
    warnings = await _events(client, f"involvedObject.uid={meta.uid},type=Warning", meta.namespace)
    # The scheduler's Events have no such time, and are about what is past.
    said = next((sentence(e.message) for e in reversed(warnings) if e.last_timestamp), "")
    cause = f"It has the node {pod.spec.node_name}, where it has not started yet. {said}"
    return Answer("Starting", cause.rstrip(), describe if said else f"Wait. {describe}")


async def _events(client: Client, fields: str, namespace: str | None) -> list[_Event]:
    """The oldest first, or none if this account may not read them."""
    with suppress(Forbidden):
        found = await client.list(kinds.EVENT, _Event, namespace=namespace, fields=fields)
        return sorted(found, key=lambda each: each.last_timestamp or "")
    return []
