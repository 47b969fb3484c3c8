"""Asking a pod to leave, within its disruption budget."""

from gpuyard.controller.state.informers import Informers
from gpuyard.kube.errors import ApiError, Conflict
from gpuyard.kube.objects import Pod


async def evict(cluster: Informers, pod: Pod, reason: str) -> bool:
    """Whether the pod is on its way out. If not, ask again later; a refusal is an Event on it.

    `reason` is a sentence for the pod's owner. A newer pod of the same name is never touched.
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
        # A budget answers 429, but two budgets on one pod answer 500, and a webhook what it likes.
        message = f"{reason} {error.message} gpuyard keeps asking."
        await cluster.record(pod, "EvictionRefused", message, warning=True)
        return False
    await cluster.record(pod, "Evicted", reason)
    return True
