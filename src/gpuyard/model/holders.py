"""Which containers hold which devices."""

from msgspec import Struct

from gpuyard.api import names


class Holder(Struct, frozen=True, kw_only=True, order=True):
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
        """Placeholders are the only pods of gpuyard's namespace that ask for devices."""
        return self.pod.startswith(f"{names.NAMESPACE}/")
