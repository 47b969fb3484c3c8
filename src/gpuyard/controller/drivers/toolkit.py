"""OpenShift's Driver Toolkit, which has an image for each version of RHCOS."""

import math

import msgspec

from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.errors import NotFound
from gpuyard.kube.objects import KubeStruct, Reference
from gpuyard.runtime.clock import Clock

REFRESH_SECONDS = 60


class _Tag(KubeStruct, frozen=True):
    name: str = ""
    source: Reference = msgspec.field(default=Reference(), name="from")


class _Spec(KubeStruct, frozen=True):
    tags: tuple[_Tag, ...] = ()


class _ImageStream(KubeStruct, frozen=True):
    spec: _Spec = _Spec()


class DriverToolkit:
    """A cached view of the toolkit's ImageStream. `images` is by RHCOS version."""

    def __init__(self, client: Client, clock: Clock) -> None:
        self._clock = clock
        self.images: dict[str, str] = {}
        self._client = client
        self._read_at = -math.inf

    async def refresh(self) -> None:
        """Reads the ImageStream again if the last read is older than REFRESH_SECONDS."""
        if self._clock.monotonic() - self._read_at < REFRESH_SECONDS:
            return
        try:
            stream = await self._client.get(
                kinds.IMAGE_STREAM, "driver-toolkit", _ImageStream, namespace="openshift"
            )
        except NotFound:
            stream = _ImageStream()
        self.images = {tag.name: tag.source.name for tag in stream.spec.tags if tag.source.name}
        self._read_at = self._clock.monotonic()
