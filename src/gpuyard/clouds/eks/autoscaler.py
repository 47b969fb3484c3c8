"""cluster-autoscaler: whether one scales a group, and how to set one up for a pool."""

import re
from collections.abc import Mapping

from msgspec import Struct

from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.objects import KubeStruct, Meta

# It takes a node with this label for unready until that has a whole nvidia.com/gpu.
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
    deployment: str
    command_line: str

    def describe_claim(self, asg_name: str, asg_tags: Mapping[str, str]) -> str:
        """In words, how it comes to scale that Auto Scaling group. Empty if it does not."""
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
        # Kubelet fills in $(NAME), and we cannot know with what.
        return bool(re.fullmatch(".*".join(map(re.escape, re.split(r"\$\(\w+\)", wanted))), text))

    return any(matches(k, key) and (not value or matches(v, value)) for k, v in asg_tags.items())


async def list_running(client: Client) -> list[Autoscaler]:
    """One that is restarting counts, and one that is scaled to zero does not."""
    return [
        Autoscaler(f"{each.metadata.namespace}/{each.metadata.name}", line)
        for each in await client.list(kinds.DEPLOYMENT, _Deployment)
        if each.spec.replicas
        for container in each.spec.template.spec.containers
        for line in [" ".join(container.command + container.args)]
        if "autoscaler" in container.image + line
    ]
