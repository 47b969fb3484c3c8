"""Pods, with what tells how they are doing and whether they are meant for a GPU."""

import re

from gpuyard.api import names
from gpuyard.kube import objects
from gpuyard.kube.objects import KubeStruct
from gpuyard.snapshot import own_pods, pods

_CUDA_IMAGE = re.compile(
    r"(?<![a-z])cuda|vector-?add|vllm-openai|tritonserver|:(.*[-_])?gpu\b"
    r"|^nvcr\.io/nvidia/(pytorch|tensorflow|tensorrt|jax|nemo)\b"
)
_CUDA_COMMAND = re.compile(r"\b(nvidia-smi|vectorAdd|deviceQuery)\b")
_VISIBLE = "NVIDIA_VISIBLE_DEVICES"


class Variable(KubeStruct, frozen=True):
    name: str = ""
    value: str = ""


class Container(objects.Container, frozen=True):
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    env: tuple[Variable, ...] = ()


class Claim(KubeStruct, frozen=True):
    name: str = ""


class PodSpec(pods.PodSpec, frozen=True):
    containers: tuple[Container, ...] = ()
    runtime_class_name: str = ""
    resource_claims: tuple[Claim, ...] = ()


class Pod(own_pods.Pod, frozen=True):
    spec: PodSpec = PodSpec()

    @property
    def forgotten_gpu(self) -> str:
        """What suggests that it needs a GPU, if it asks for none. Otherwise empty.

        Drivers, plugins and exporters ask for none on purpose, and those are DaemonSets.
        """
        ours = self.metadata.namespace == names.NAMESPACE
        if ours or self.of_daemon_set or self.asks_for_gpus or self.spec.resource_claims:
            return ""
        for container in self.spec.containers:
            if _CUDA_IMAGE.search(container.image):
                return f"has the CUDA image {container.image}"
            if found := _CUDA_COMMAND.search(" ".join(container.command + container.args)):
                return f"runs {found[0]}"
            if any(
                v.name == _VISIBLE and v.value not in ("", "none", "void") for v in container.env
            ):
                return f"sets {_VISIBLE}"
        return "names the RuntimeClass nvidia" if self.spec.runtime_class_name == "nvidia" else ""
