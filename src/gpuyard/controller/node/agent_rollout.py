"""Keeps a rollout of the agent's DaemonSet from stalling on a timer that Kubernetes has lost.

The DaemonSet controller deletes an old pod once the new one has been ready for minReadySeconds. It
keeps only the earliest such timer for each DaemonSet, so of two pods that become ready a few
seconds apart, the second can be overlooked until any pod of the DaemonSet changes.
"""

from gpuyard.api import names
from gpuyard.api.meta import timestamp
from gpuyard.controller.state.informers import Informers
from gpuyard.kube import kinds
from gpuyard.runtime.workqueue import WorkQueue
from gpuyard.snapshot.own_pods import NAME_LABEL

RESYNC_ANNOTATION = f"{names.GROUP}/rollout-resync"
# Longer than the DaemonSet's minReadySeconds.
RESYNC_SECONDS = 12


class AgentRolloutController:
    """Annotates an agent pod while a node keeps two ready ones, so that Kubernetes looks again."""

    def __init__(self, cluster: Informers) -> None:
        self._cluster = cluster
        self._queue = WorkQueue("agent-rollout", self._reconcile)
        # By node with two ready agents: when to annotate one of them next.
        self._due: dict[str, float] = {}
        cluster.subscribe(kinds.POD, self._pod_changed)

    async def run(self) -> None:
        await self._queue.run()

    def _pod_changed(self, key: str) -> None:
        if key.startswith(f"{names.NAMESPACE}/") and (pod := self._cluster.pods.get(key)):
            self._queue.add(pod.spec.node_name)

    async def _reconcile(self, node: str) -> float | None:
        ready = [
            pod.metadata.name
            for pod in self._cluster.pods_on(node)
            if pod.is_ours and pod.metadata.labels.get(NAME_LABEL) == names.AGENT
            if pod.ready and not pod.metadata.deletion_timestamp
        ]
        if len(ready) < 2:
            self._due.pop(node, None)
            return None
        clock = self._cluster.clock
        now = clock.monotonic()
        if (due := self._due.setdefault(node, now + RESYNC_SECONDS)) > now:
            return due - now
        patch = {"metadata": {"annotations": {RESYNC_ANNOTATION: timestamp(clock.time())}}}
        await self._cluster.client.patch(kinds.POD, ready[0], patch, namespace=names.NAMESPACE)
        self._due[node] = now + RESYNC_SECONDS
        return RESYNC_SECONDS
