"""Which containers hold which devices."""

import re

from msgspec import Struct

from gpuyard.api import names

_GPU_RESOURCE = re.compile(r"nvidia\.com/(gpu|mig-)")
_OUR_ID = re.compile(r"(GPU|MIG)-[0-9a-f-]{36}(::[0-9]+)?")


class DeviceAllocation(Struct, frozen=True, kw_only=True, order=True):
    """`pod` is `namespace/name`, and `id` the device ID that kubelet gave the container."""

    pod: str
    container: str
    resource: str
    id: str

    @property
    def uuid(self) -> str:
        """Of the GPU or slice. A replica's ID is `UUID::n`."""
        return self.id.partition("::")[0]

    @property
    def shares(self) -> bool:
        return "::" in self.id

    @property
    def is_placeholder(self) -> bool:
        return self.pod.startswith(f"{names.NAMESPACE}/{names.PLACEHOLDER_PREFIX}")

    @property
    def is_foreign(self) -> bool:
        """Whether another plugin gave out a GPU under an ID that does not say which it is."""
        return bool(_GPU_RESOURCE.match(self.resource)) and not _OUR_ID.fullmatch(self.id)
