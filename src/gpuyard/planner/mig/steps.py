"""The steps of a MIG change. Each step is one NVML write, and is safe to repeat.

A step names a GPU instance by its profile and first memory slice, since the instance's ID is not
known before it exists. A slice is a compute instance, which is what a pod gets.
"""

from msgspec import Struct

from gpuyard.api.mig import Profile
from gpuyard.model.profiles import slice_name


class SetMode(Struct, frozen=True):
    """Turns MIG mode on or off."""

    enabled: bool

    def __str__(self) -> str:
        return f"turn MIG {'on' if self.enabled else 'off'}"


class DestroySlice(Struct, frozen=True):
    """Destroys a compute instance."""

    name: str
    uuid: str

    def __str__(self) -> str:
        return f"destroy the slice {self.name} ({self.uuid})"


class DestroyInstance(Struct, frozen=True):
    """Destroys a GPU instance that has no compute instances left."""

    profile: Profile
    start: int

    def __str__(self) -> str:
        return f"destroy the instance {self.profile.name} at {self.start}"


class CreateInstance(Struct, frozen=True):
    """Creates a GPU instance."""

    profile: Profile
    start: int

    def __str__(self) -> str:
        return f"create the instance {self.profile.name} at {self.start}"


class CreateSlice(Struct, frozen=True):
    """Creates a compute instance. Its GPU instance then has `count` of this size."""

    profile: Profile
    start: int
    compute_slices: int
    count: int

    def __str__(self) -> str:
        name = slice_name(self.profile.name, self.compute_slices)
        return f"create the slice {name} at {self.start}"


Step = SetMode | DestroySlice | DestroyInstance | CreateInstance | CreateSlice
