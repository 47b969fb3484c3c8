"""The agent's view of the cluster: its own node's objects, and the policies."""

import asyncio
import contextlib
from collections.abc import Callable

from gpuyard.kube import kinds, objects
from gpuyard.kube.client import Client
from gpuyard.kube.informer import Informer
from gpuyard.kube.objects import GpuNode, GpuPolicy, KubeStruct, Node

# After this long without the API server, the agent serves kubelet from what it remembers.
_PATIENCE_SECONDS = 5


class HostPath(KubeStruct, frozen=True):
    path: str = ""


class Volume(KubeStruct, frozen=True):
    host_path: HostPath | None = None


class PodSpec(objects.PodSpec, frozen=True):
    volumes: tuple[Volume, ...] = ()


class Pod(objects.Pod, frozen=True):
    """A pod with its hostPath volumes, by which another device plugin is recognised."""

    spec: PodSpec = PodSpec()


class NodeInformers:
    def __init__(self, client: Client, name: str, on_change: Callable[[str], None]) -> None:
        self.client = client
        self.name = name
        own = f"metadata.name={name}"
        self._nodes = Informer(client, kinds.NODE, Node, fields=own, on_change=on_change)
        self._gpu_nodes = Informer(client, kinds.GPU_NODE, GpuNode, fields=own, on_change=on_change)
        self.policies = Informer(client, kinds.GPU_POLICY, GpuPolicy, on_change=on_change)
        here = f"spec.nodeName={name}"
        self.pods = Informer(client, kinds.POD, Pod, fields=here, on_change=on_change)
        self._caches = (self._nodes, self._gpu_nodes, self.policies, self.pods)
        self._on_change = on_change

    @property
    def synced(self) -> bool:
        return all(cache.synced.is_set() for cache in self._caches)

    @property
    def node(self) -> Node | None:
        return self._nodes.get(self.name)

    @property
    def gpu_node(self) -> GpuNode | None:
        return self._gpu_nodes.get(self.name)

    def live_pods(self) -> list[Pod]:
        return [pod for pod in self.pods.values() if not pod.finished]

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for cache in self._caches:
                tasks.create_task(cache.run())
            await self._until_synced()
            self._on_change("")

    async def synced_or_away(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._until_synced(), _PATIENCE_SECONDS)

    async def _until_synced(self) -> None:
        for cache in self._caches:
            await cache.synced.wait()
