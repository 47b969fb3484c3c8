"""Posting Kubernetes Events, which `kubectl describe` shows under an object."""

import logging
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from gpuyard.api.meta import timestamp
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.errors import KubeError
from gpuyard.kube.kinds import Kind
from gpuyard.kube.objects import Meta, Reference
from gpuyard.runtime.clock import SYSTEM_CLOCK, Clock

log = logging.getLogger(__name__)

_LONGEST_MESSAGE_BYTES = 1024
_DEDUPLICATION_SECONDS = 600


@dataclass
class _RecentEvent:
    expires: float
    posted: bool = False  # Also true while the request is under way.


class Recorder:
    """Logs and posts the Events of the component `source`, leaving out repeats."""

    def __init__(self, client: Client, source: str, clock: Clock = SYSTEM_CLOCK) -> None:
        self._client = client
        self._source = source
        self._clock = clock
        self._recent: OrderedDict[tuple[object, ...], _RecentEvent] = OrderedDict()

    async def record(
        self,
        kind: Kind,
        metadata: Meta,
        reason: str,
        message: str,
        *,
        warning: bool = False,
        deduplicate: bool = True,
    ) -> bool:
        """Posts an Event about an object. Returns False, and never raises, if the API call fails.

        An Event that was posted for the same generation of the object in the last ten minutes is
        left out. An Event that failed to post is tried again by the next call. Pass
        `deduplicate=False` to report a transition, which is news each time that it happens.
        """
        now = self._clock.monotonic()
        while self._recent and next(iter(self._recent.values())).expires <= now:
            self._recent.popitem(last=False)
        identity = kind, metadata.namespace, metadata.name, metadata.uid, metadata.generation
        key = *identity, reason, message
        if not deduplicate:
            self._recent.pop(key, None)
        if first_try := key not in self._recent:
            self._recent[key] = _RecentEvent(now + _DEDUPLICATION_SECONDS)
            level = logging.WARNING if warning else logging.INFO
            log.log(level, "%s %s: %s: %s", kind.kind, metadata.name, reason, message)
        recent = self._recent[key]
        if recent.posted:
            return True
        recent.posted, succeeded = True, False
        try:
            await self._client.create(self._manifest(kind, metadata, reason, message, warning))
            succeeded = True
        except KubeError as error:
            level = logging.WARNING if first_try else logging.DEBUG
            log.log(level, "The Event %s was not posted. %s", reason, error.message)
        finally:
            recent.posted = succeeded
        return succeeded

    def _manifest(
        self, kind: Kind, metadata: Meta, reason: str, message: str, warning: bool
    ) -> dict[str, Any]:
        # `kubectl describe` looks Events up by UID, and also accepts a Node's name as its UID.
        uid = metadata.uid or (metadata.name if kind == kinds.NODE else "")
        involved = Reference(kind.api_version, kind.kind, metadata.name, uid, metadata.namespace)
        shortened = message.encode(errors="replace")[:_LONGEST_MESSAGE_BYTES]
        now = timestamp(self._clock.time())
        return {
            "apiVersion": kinds.EVENT.api_version,
            "kind": kinds.EVENT.kind,
            "metadata": {
                "generateName": f"{metadata.name[:56].rstrip('.')}-",
                "namespace": metadata.namespace or "default",
            },
            "involvedObject": involved,
            "type": "Warning" if warning else "Normal",
            "reason": reason,
            "message": shortened.decode(errors="ignore"),
            "source": {"component": self._source},
            "reportingComponent": self._source,
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
