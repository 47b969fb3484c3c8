"""Evicts the pods that are in a MIG layout's way, where the node's policy allows it."""

from gpuyard.api.gpunode import AppliedPolicy, LayoutStatus
from gpuyard.api.policy import ON_DEMAND
from gpuyard.controller.disruption.eviction import evict
from gpuyard.controller.state.informers import Informers
from gpuyard.kube import kinds
from gpuyard.kube.objects import Pod
from gpuyard.model.policy import layout_name
from gpuyard.runtime.workqueue import WorkQueue

_ASK_AGAIN_SECONDS = 5


class LayoutEvictions:
    def __init__(self, cluster: Informers) -> None:
        self._cluster = cluster
        self._loop = WorkQueue("layout-evictions", self._reconcile)
        # A report has only names, and a StatefulSet gives an evicted pod's name to the next one.
        # So for as long as a node's report stands, each name means the first UID seen with it.
        self._meant: dict[str, tuple[LayoutStatus, dict[str, str]]] = {}
        cluster.subscribe_by_node(
            self._loop.add, kinds.NODE, kinds.GPU_NODE, kinds.GPU_POLICY, kinds.POD
        )

    async def run(self) -> None:
        await self._loop.run()

    async def _reconcile(self, node: str) -> float | None:
        earlier, uids = self._meant.pop(node, (None, {}))
        if not (layout := self._layout_to_clear(node)):
            return None
        uids = uids if layout == earlier else {}
        self._meant[node] = layout, uids
        reason = (
            f"The MIG layout {layout.name} needs this pod's GPU on {node}, and the GpuPolicy "
            f"{self._cluster.policy_of(node).policy.name} has mig.evict."
        )
        refused = False
        for pod in filter(None, map(self._cluster.pods.get, layout.blocked_by)):
            meant = uids.setdefault(pod.key, pod.metadata.uid) == pod.metadata.uid
            if meant and _may_go(pod, node) and not await evict(self._cluster, pod, reason):
                refused = True
        return _ASK_AGAIN_SECONDS if refused else None

    def _layout_to_clear(self, name: str) -> LayoutStatus | None:
        """The agent's report, if it is about what is wanted now and pods may be evicted for it."""
        node, gpu_node = self._cluster.nodes.get(name), self._cluster.gpu_nodes.get(name)
        policy = self._cluster.policy_of(name).policy
        if not (node and gpu_node and policy.spec.mig.evict) or policy.mistake:
            return None
        layout = gpu_node.status.layout
        current = (
            gpu_node.status.policy == AppliedPolicy(name=policy.name, generation=policy.generation)
            and layout is not None
            and layout.name == layout_name(policy.spec, node.metadata.labels)
            and layout.state == "pending"
            # Or any waiting pod, whatever its priority, could have running ones evicted.
            and layout.name != ON_DEMAND
        )
        return layout if current else None


def _may_go(pod: Pod, node: str) -> bool:
    """Checked here because an agent writes the list, and has no say over other pods."""
    return (
        pod.spec.node_name == node
        and pod.asks_for_gpus
        and not (pod.finished or pod.of_daemon_set or pod.is_placeholder)
    )
