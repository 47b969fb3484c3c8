"""Checks the MIG geometry in a GpuNode's status before the model works with it.

A node's agent writes the status, so a broken or compromised node can put any numbers there. The
planner shifts by those numbers and searches through their combinations.
"""

from functools import lru_cache

from msgspec.structs import replace

from gpuyard.api.gpunode import GpuNodeStatus, GpuStatus
from gpuyard.api.mig import MAX_MEMORY_SLICES, MAX_PROFILES, Instance, Profile
from gpuyard.model.profiles import UNPLACED

INVALID_REPORT = "InvalidReport"
# NVML's largest profile has eight compute slices, and every instance and slice takes at least one.
_MAX_COMPUTE_SLICES = 8


def sanitized_status(status: GpuNodeStatus) -> GpuNodeStatus:
    """Returns `status` with each GPU of impossible MIG geometry marked Unusable and emptied."""
    flaws = [_flaw(gpu, status.profiles.get(gpu.product, ())) for gpu in status.gpus]
    if not any(flaws):
        return status
    gpus = zip(status.gpus, flaws, strict=True)
    return replace(status, gpus=tuple(_invalid(gpu, flaw) if flaw else gpu for gpu, flaw in gpus))


def _invalid(gpu: GpuStatus, flaw: str) -> GpuStatus:
    message = (
        f"The GpuNode reports {flaw}, so nothing is planned for this GPU. Restart the node's "
        "agent. If that does not help, check the node and its driver."
    )
    return replace(gpu, state="Unusable", reason=INVALID_REPORT, message=message, instances=())


def _flaw(gpu: GpuStatus, profiles: tuple[Profile, ...]) -> str:
    if len(gpu.instances) > _MAX_COMPUTE_SLICES:
        return f"{len(gpu.instances)} MIG instances on one card"
    if not all(map(_is_possible_instance, gpu.instances)):
        return "a MIG instance with an impossible place or size"
    return _profiles_flaw(profiles)


@lru_cache(maxsize=64)
def _profiles_flaw(profiles: tuple[Profile, ...]) -> str:
    if len(profiles) > MAX_PROFILES:
        return f"{len(profiles)} MIG profiles for one card"
    if len({each.name for each in profiles}) < len(profiles):
        return "two MIG profiles of one name"
    if not all(map(_is_possible_profile, profiles)):
        return "a MIG profile with an impossible place or size"
    if len({start for each in profiles for start in each.starts}) > _MAX_COMPUTE_SLICES:
        return "more places for MIG instances than a card has"
    return ""


def _is_possible_profile(profile: Profile) -> bool:
    """Whether a real GPU could have the profile. Only root is told placements and sizes."""
    return (
        1 <= profile.compute_slices <= _MAX_COMPUTE_SLICES
        and bool(profile.starts) <= profile.size <= MAX_MEMORY_SLICES
        and len(set(profile.starts)) == len(profile.starts)
        and all(0 <= start < MAX_MEMORY_SLICES for start in profile.starts)
    )


def _is_possible_instance(instance: Instance) -> bool:
    return (
        UNPLACED <= instance.start < MAX_MEMORY_SLICES
        and 0 <= instance.size <= MAX_MEMORY_SLICES
        and len(instance.slices) <= _MAX_COMPUTE_SLICES
        and all(0 <= each.compute_slices <= _MAX_COMPUTE_SLICES for each in instance.slices)
    )
