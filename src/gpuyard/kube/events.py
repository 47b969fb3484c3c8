"""Events: what `kubectl describe` shows under an object."""

import logging

from msgspec.structs import replace

from gpuyard.api.meta import timestamp
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.errors import KubeError
from gpuyard.kube.objects import Reference

log = logging.getLogger(__name__)

_LONGEST_MESSAGE = 1024


async def record(
    client: Client, involved: Reference, reason: str, message: str, *, warning: bool, source: str
) -> None:
    """Adds an Event about `involved`. API trouble is logged: no Event is worth failing for."""
    if involved.kind == kinds.NODE.kind and not involved.uid:
        # `kubectl describe` looks Events up by UID, and for a Node also takes its name as one.
        involved = replace(involved, uid=involved.name)
    now = timestamp()
    event = {
        "apiVersion": kinds.EVENT.api_version,
        "kind": kinds.EVENT.kind,
        "metadata": {
            "generateName": f"{involved.name[:56].rstrip('.')}-",
            "namespace": involved.namespace or "default",
        },
        "involvedObject": involved,
        "type": "Warning" if warning else "Normal",
        "reason": reason,
        "message": message.encode(errors="replace")[:_LONGEST_MESSAGE].decode(errors="ignore"),
        "source": {"component": source},
        "reportingComponent": source,
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    try:
        await client.create(event)
    except KubeError as error:
        log.warning("%s The Event was %s: %s", error.message, reason, message)
