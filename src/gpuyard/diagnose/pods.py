"""Recognises a pod that is meant to use a GPU and requests none."""

import re

from gpuyard.kube.pod_detail import PodDetail

_CUDA_IMAGE = re.compile(
    r"(?<![a-z])cuda|vector-?add|vllm-openai|tritonserver|:(.*[-_])?gpu\b"
    r"|^nvcr\.io/nvidia/(pytorch|tensorflow|tensorrt|jax|nemo)\b"
)
_CUDA_COMMAND = re.compile(r"\b(nvidia-smi|vectorAdd|deviceQuery)\b")
_VISIBLE = "NVIDIA_VISIBLE_DEVICES"


def sign_of_unrequested_gpu(pod: PodDetail) -> str:
    """What suggests that the pod needs a GPU, if it requests none. Otherwise an empty string.

    The result completes the sentence "The pod ...". DaemonSets are exempt: drivers, device plugins
    and exporters request no GPU on purpose.
    """
    if pod.is_ours or pod.of_daemon_set or pod.asks_for_gpus or pod.spec.resource_claims:
        return ""
    for container in pod.spec.containers:
        if _CUDA_IMAGE.search(container.image):
            return f"has the CUDA image {container.image}"
        if found := _CUDA_COMMAND.search(" ".join(container.command + container.args)):
            return f"runs {found[0]}"
        if any(v.name == _VISIBLE and v.value not in ("", "none", "void") for v in container.env):
            return f"sets {_VISIBLE}"
    return "names the RuntimeClass nvidia" if pod.spec.runtime_class_name == "nvidia" else ""
