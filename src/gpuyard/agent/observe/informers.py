"""Watches the API objects that the agent needs: its own node's, and the policies."""

import asyncio
import contextlib
from collections.abc import Callable

from gpuyard.agent.observed import ClusterObjects
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.informer import Informer
from gpuyard.kube.objects import GpuNode, GpuPolicy, Node, Pod
from gpuyard.model.resources import is_known_gpu
from gpuyard.runtime.clock import SYSTEM_CLOCK

# After this long without the API server, the agent serves kubelet from its checkpoint.
_SYNC_TIMEOUT_SECONDS = 5
# The scheduler's first backoff, and the time that it takes to list the Nodes again.
_RELIST_SECONDS = 3


class NodeInformers:
    """The informers for the Node, its GpuNode, its pods and all GpuPolicies."""

    def __init__(self, client: Client, name: str, on_change: Callable[[str], None]) -> None:
        self.client = client
        self.name = name
        own = f"metadata.name={name}"
        self._nodes = Informer(client, kinds.NODE, Node, fields=own, on_change=on_change)
        self._gpu_nodes = Informer(client, kinds.GPU_NODE, GpuNode, fields=own, on_change=on_change)
        self.policies = Informer(client, kinds.GPU_POLICY, GpuPolicy, on_change=on_change)
        here = f"spec.nodeName={name}"
        self.pods = Informer(client, kinds.POD, Pod, fields=here, on_change=on_change)
        self._informers = (self._nodes, self._gpu_nodes, self.policies, self.pods)
        self._on_change = on_change

    @property
    def synced(self) -> bool:
        return all(informer.synced.is_set() for informer in self._informers)

    @property
    def node(self) -> Node | None:
        return self._nodes.get(self.name)

    @property
    def gpu_node(self) -> GpuNode | None:
        return self._gpu_nodes.get(self.name)

    @property
    def scheduler_may_lag(self) -> bool:
        """Whether the scheduler may have missed changes, after an outage of the API server.

        Each of its watches reconnects by itself. So it may see that a pod has gone, and not yet
        that the pod's device has. Its backoff can reach twice the outage's length, up to a minute.
        """
        if not self._nodes.last_outage:
            return False
        began, ended = self._nodes.last_outage
        return SYSTEM_CLOCK.monotonic() < ended + min(2 * (ended - began), 60) + _RELIST_SECONDS

    def live_pods(self) -> list[Pod]:
        return [pod for pod in self.pods.values() if not pod.finished]

    def device_plugin_pods(self) -> list[str]:
        """Returns the pods that request a GPU resource for which the scheduler made no claim."""

        def needs_plugin(pod: Pod) -> bool:
            claim = pod.status.extended_resource_claim_status
            by_claim = {each.resource_name for each in claim.request_mappings} if claim else ()
            return any(
                is_known_gpu(resource) and count != "0" and resource not in by_claim
                for container in (*pod.spec.init_containers, *pod.spec.containers)
                for resource, count in container.resources.limits.items()
            )

        return sorted(pod.key for pod in self.live_pods() if needs_plugin(pod))

    def observe(self) -> ClusterObjects | None:
        """Returns the current objects, or None until every informer has listed them once."""
        if not self.synced:
            return None
        pods = self.live_pods()
        return ClusterObjects(
            node_labels=self.node.metadata.labels if self.node else None,
            gpu_node=self.gpu_node,
            policies=tuple(each.read() for each in self.policies.values()),
            has_gpu_pods=any(pod.asks_for_gpus and not pod.is_placeholder for pod in pods),
        )

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for informer in self._informers:
                tasks.create_task(informer.run())
            await self._until_synced()
            self._on_change("")

    async def wait_until_synced_or_unreachable(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._until_synced(), _SYNC_TIMEOUT_SECONDS)

    async def _until_synced(self) -> None:
        for informer in self._informers:
            await informer.synced.wait()
