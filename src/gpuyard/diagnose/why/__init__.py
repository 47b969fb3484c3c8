"""`gpuyard why`: explains why a pod has no GPU, and what to do about it."""

from gpuyard.diagnose import cluster_view
from gpuyard.diagnose.why import bound, pending
from gpuyard.diagnose.why.answer import Answer, quote_scheduler
from gpuyard.errors import GpuyardError
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.errors import Forbidden, NotFound
from gpuyard.kube.pod_detail import PodDetail

__all__ = ["Answer", "why"]


async def why(client: Client, namespace: str, name: str) -> Answer:
    """Reads a pod and explains its state. Raises GpuyardError if there is no such pod."""
    try:
        pod = await client.get(kinds.POD, name, PodDetail, namespace=namespace)
    except NotFound:
        raise GpuyardError(
            f"The namespace {namespace} has no pod {name!r}.",
            "Check the name, or give its namespace with -n.",
        ) from None
    if pod.spec.node_name or pod.finished:
        return await bound.explain(client, pod)
    try:
        return pending.explain(pod, await cluster_view.read(client))
    except Forbidden as error:
        fix = f"Ask someone who may read the whole cluster to run this. {error.message}"
        return Answer("Unschedulable", quote_scheduler(pod), fix)
