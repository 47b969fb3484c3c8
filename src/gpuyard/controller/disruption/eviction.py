"""Evicts one pod through the Eviction API, which respects its PodDisruptionBudget."""

from gpuyard.controller.state.informers import Informers
from gpuyard.kube.errors import ApiError, Conflict
from gpuyard.kube.objects import Pod


async def evict(cluster: Informers, pod: Pod, explanation: str) -> bool:
    """Returns whether the pod is terminating. If not, call again later.

    `explanation` is a sentence for the pod's owner, in an Event. A refusal is an Event too. A newer
    pod of the same name is never touched.
    """
    meta = pod.metadata
    if meta.deletion_timestamp:
        return True
    try:
        await cluster.client.evict(meta.name, namespace=meta.namespace, uid=meta.uid)
    except Conflict:
        # Another pod has its name by now, or its budget was being changed.
        return False
    except ApiError as error:
        # A budget answers 429, two budgets on one pod answer 500, and a webhook any status.
        message = f"{explanation} {error.message} gpuyard keeps trying."
        await cluster.record(pod, "EvictionRefused", message, warning=True)
        return False
    await cluster.record(pod, "Evicted", explanation)
    return True
