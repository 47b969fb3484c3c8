"""Speaks for agents that are gone: their GpuNodes are not Ready, and their Nodes offer no GPU.

An agent that is at work puts both right at once, so each is written once for each new sign and
never fought over: a pod's status can lag behind its process.
"""

import asyncio
import re

import msgspec

from gpuyard.api import gpunode, names
from gpuyard.api.meta import Condition, condition, find, stamped, timestamp
from gpuyard.controller.state.index import Index
from gpuyard.controller.state.informers import Informers
from gpuyard.kube import kinds
from gpuyard.kube.informer import Informer
from gpuyard.kube.objects import GpuNode, Node
from gpuyard.kube.pod_detail import PodDetail
from gpuyard.runtime.workqueue import WorkQueue
from gpuyard.snapshot import own_pods

# Kubelet's words when it refuses a pod for a resource whose plugin is gone.
_NO_PLUGIN = re.compile(r"no healthy devices present|cannot allocate unregistered device")


class MissingAgentController:
    """Watches gpuyard's own pods."""

    def __init__(self, cluster: Informers) -> None:
        self._cluster = cluster
        self._loop = WorkQueue("agents", self._reconcile, workers=8)
        self._pods = Informer(
            cluster.client,
            kinds.POD,
            PodDetail,
            namespace=names.NAMESPACE,
            labels=f"{own_pods.NAME_LABEL} in ({names.AGENT},{names.CONTROLLER})",
            on_change=self._own_pod_changed,
        )
        self._agents_by_node = Index()
        # By node: the Ready condition that was last written, with the agent's restarts by then.
        self._written: dict[str, tuple[Condition, int]] = {}
        # By node: the words of kubelet's refusals, among which are the resources without a plugin.
        self._to_zero: dict[str, set[str]] = {}
        self._refused: set[str] = set()
        cluster.subscribe(kinds.POD, self._pod_changed)
        # Those refusals are from before this controller's time.
        self._to_zero.clear()
        cluster.subscribe_by_node(self._loop.add, kinds.NODE, kinds.GPU_NODE)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._pods.run())
            await self.synced()
            await self._loop.run()

    async def synced(self) -> None:
        await self._pods.synced.wait()

    def broken_image(self) -> str:
        """Why the agent of a new node would not start. Empty unless that is to be expected."""
        image = own_pods.agent_image(self._cluster.daemon_sets.values())
        return own_pods.broken_image(image, self._pods.values())

    def gone(self) -> set[str]:
        """The GPU nodes that run no agent."""
        return {
            name
            for name, (ready, _) in self._written.items()
            if ready.reason == own_pods.AGENT_NOT_RUNNING
        }

    def _own_pod_changed(self, key: str) -> None:
        pod = self._pods.get(key)
        is_agent = pod and pod.metadata.labels.get(own_pods.NAME_LABEL) == names.AGENT
        for node in self._agents_by_node.put(key, pod.spec.node_name if pod and is_agent else ""):
            self._loop.add(node)

    def _pod_changed(self, key: str) -> None:
        """Kubelet takes a second to notice a dead container, so a refused pod may tell first."""
        pod = self._cluster.pods.get(key)
        if not (pod and pod.status.reason == "UnexpectedAdmissionError"):
            self._refused.discard(key)
        elif key not in self._refused and _NO_PLUGIN.search(pod.status.message):
            self._refused.add(key)
            named = (word.rstrip(",") for word in pod.status.message.split())
            self._to_zero.setdefault(pod.spec.node_name, set()).update(named)
            self._loop.add(pod.spec.node_name)

    async def _reconcile(self, name: str) -> None:
        node, gpu_node = self._cluster.nodes.get(name), self._cluster.gpu_nodes.get(name)
        if not (node and gpu_node and gpu_node.status.agent_version):
            self._written.pop(name, None)
            self._to_zero.pop(name, None)
            return
        keys = self._agents_by_node.members(name)
        agent = own_pods.serving(pod for key in keys if (pod := self._pods.get(key)))
        ready = _readiness(node, agent)
        restarts = agent.container.restart_count if agent else 0
        wanted = self._to_zero.pop(name, set())
        if ready and name not in self._written and node.status.ready:
            wanted.update(gpu_node.status.resources)
        await self._zero_count(node, wanted & gpu_node.status.resources.keys())
        if not ready:
            self._written.pop(name, None)
        elif (ready, restarts) != self._written.get(name):
            await self._write(gpu_node, ready)
            self._written[name] = ready, restarts
            if agent and own_pods.failure(agent):
                await self._cluster.record(node, ready.reason, ready.message, warning=True)

    async def _zero_count(self, node: Node, resources: set[str]) -> None:
        """Kubelet's own report would do the same, up to 10 s later."""
        if zeros := {r: "0" for r in resources if node.status.allocatable.get(r, "0") != "0"}:
            patch = {"status": {"allocatable": zeros}}
            name = node.metadata.name
            await self._cluster.client.patch(kinds.NODE, name, patch, subresource="status")

    async def _write(self, gpu_node: GpuNode, ready: Condition) -> None:
        meta, old = gpu_node.metadata, gpu_node.status.conditions
        said = find(old, gpunode.READY)
        # On a node that is not Ready, an agent's own complaint is the more telling cause.
        if said and said.status != "True" and ready.reason != own_pods.AGENT_NOT_RUNNING:
            return
        others = [each for each in old if each.type != gpunode.READY]
        conditions = [*stamped([ready], old, timestamp(), meta.generation), *others]
        patch = {
            "metadata": {"resourceVersion": meta.resource_version},
            "status": {"conditions": msgspec.to_builtins(conditions)},
        }
        await self._cluster.client.patch(kinds.GPU_NODE, meta.name, patch, subresource="status")


def _readiness(node: Node, agent: PodDetail | None) -> Condition | None:
    """The Ready condition of a GpuNode whose agent cannot speak for itself, or else None."""
    if why := own_pods.absence(agent):
        message = (
            f"New pods get no GPU here: {why}. See `kubectl -n {names.NAMESPACE} get pods -o wide`."
        )
        return condition(gpunode.READY, False, own_pods.AGENT_NOT_RUNNING, message)
    if not node.status.ready:
        message = f"The node is not Ready. See `kubectl describe node {node.metadata.name}`."
        return condition(gpunode.READY, False, "NodeDown", message)
    return None
