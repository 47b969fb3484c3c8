"""The changes that can be made to a card. Each is one NVML write, and safe to repeat.

A GPU instance is named by profile and start, since its ID is not known before it exists.
"""

from msgspec import Struct

from gpuyard.api.mig import Profile
from gpuyard.model.profiles import slice_name


class SetMode(Struct, frozen=True):
    enabled: bool

    def __str__(self) -> str:
        return f"turn MIG {'on' if self.enabled else 'off'}"


class DestroySlice(Struct, frozen=True):
    name: str
    uuid: str

    def __str__(self) -> str:
        return f"destroy the slice {self.name} ({self.uuid})"


class DestroyInstance(Struct, frozen=True):
    profile: Profile
    start: int

    def __str__(self) -> str:
        return f"destroy the instance {self.profile.name} at {self.start}"


class CreateInstance(Struct, frozen=True):
    profile: Profile
    start: int

    def __str__(self) -> str:
        return f"create the instance {self.profile.name} at {self.start}"


class CreateSlice(Struct, frozen=True):
    """`count` is how many slices of this size the instance has afterwards."""

    profile: Profile
    start: int
    compute_slices: int
    count: int

    def __str__(self) -> str:
        name = slice_name(self.profile.name, self.compute_slices)
        return f"create the slice {name} at {self.start}"


Step = SetMode | DestroySlice | DestroyInstance | CreateInstance | CreateSlice
