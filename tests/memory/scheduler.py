"""A stand-in for the one thing that a drain needs from the scheduler: refusing its probe pods."""

import asyncio

from gpuyard.api import names
from gpuyard.kube import kinds

_REFUSED = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}


def pending_probes(api_server):
    """The names of the probe pods that the scheduler has not answered."""
    pods = api_server.objects(kinds.POD, namespace=names.NAMESPACE, labels=names.PLACEHOLDER_LABEL)
    return [
        pod["metadata"]["name"]
        for pod in pods
        if pod["metadata"]["ownerReferences"][0]["kind"] == kinds.NODE.kind
        and not (pod["spec"].get("nodeName") or pod.get("status", {}).get("conditions"))
    ]


async def refuse_probes(api_server):
    """Marks each probe pod Unschedulable, as a scheduler does that has seen the node's taint."""
    while True:
        for name in pending_probes(api_server):
            patch = {"status": {"conditions": [_REFUSED]}}
            api_server.patch(kinds.POD, name, patch, namespace=names.NAMESPACE)
        await asyncio.sleep(1)
