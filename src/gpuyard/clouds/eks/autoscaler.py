"""Finds cluster-autoscaler in the cluster, and tells which Auto Scaling groups it scales."""

import re
from collections.abc import Mapping

from msgspec import Struct

from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.objects import KubeStruct, Meta

# cluster-autoscaler treats a node with this label as unready until it advertises nvidia.com/gpu.
GPU_LABEL = "k8s.amazonaws.com/accelerator"


class _Container(KubeStruct, frozen=True):
    image: str = ""
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()


class _PodSpec(KubeStruct, frozen=True):
    containers: tuple[_Container, ...] = ()


class _Template(KubeStruct, frozen=True):
    spec: _PodSpec


class _Spec(KubeStruct, frozen=True):
    template: _Template
    replicas: int = 1


class _Deployment(KubeStruct, frozen=True):
    metadata: Meta
    spec: _Spec


class Autoscaler(Struct, frozen=True):
    """A Deployment of cluster-autoscaler, with its container's command line."""

    deployment: str
    command_line: str

    def describe_claim(self, asg_name: str, asg_tags: Mapping[str, str]) -> str:
        """Describe which flag makes it scale that Auto Scaling group, or return "" if none does."""
        who = f"cluster-autoscaler (the Deployment {self.deployment})"
        if asg_name in self._flag_values("nodes", r"\d+:\d+:"):
            return f"{who}, whose --nodes names {asg_name}"
        for wanted in self._flag_values("node-group-auto-discovery", "asg:tag="):
            pairs = [each.partition("=") for each in wanted.split(",")]
            if all(_has_tag(asg_tags, key, value) for key, _, value in pairs):
                return f"{who}, which finds {asg_name} by the tags {wanted}"
        return ""

    def _flag_values(self, flag: str, prefix: str) -> list[str]:
        return re.findall(rf"""--{flag}[= ]["']?{prefix}([^\s"']+)""", self.command_line)


def _has_tag(asg_tags: Mapping[str, str], key: str, value: str) -> bool:
    def matches(text: str, wanted: str) -> bool:
        # Kubelet replaces $(NAME) with a variable that is unknown here, so it matches anything.
        return bool(re.fullmatch(".*".join(map(re.escape, re.split(r"\$\(\w+\)", wanted))), text))

    return any(matches(k, key) and (not value or matches(v, value)) for k, v in asg_tags.items())


async def list_running(client: Client) -> list[Autoscaler]:
    """Return the cluster-autoscalers that have replicas, even if their pods are not ready."""
    return [
        Autoscaler(f"{each.metadata.namespace}/{each.metadata.name}", line)
        for each in await client.list(kinds.DEPLOYMENT, _Deployment)
        if each.spec.replicas
        for container in each.spec.template.spec.containers
        for line in [" ".join(container.command + container.args)]
        if "autoscaler" in container.image + line
    ]
