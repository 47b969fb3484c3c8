"""Fake NVML calls for MIG: the mode, GPU instances, compute instances and MIG devices."""

from __future__ import annotations

from .. import mig
from ..store import Failure
from . import status
from .calls import (
    COMPUTE_INSTANCE,
    GPU,
    GPU_INSTANCE,
    MIG_DEVICE,
    Call,
    Listing,
    Target,
    export,
    handle,
    require,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..schema import Profile

# The lengths of the two enums of profiles in driver 580. nvidia-ml-py may know longer ones.
_PROFILE_COUNT, _COMPUTE_PROFILE_COUNT = 17, 8


@export("nvmlDeviceGetMigMode", "g")
def mode(call: Call, device: Target) -> tuple[bool, bool]:
    mig.table(device.card)
    return device.card["mig"], device.card["pending_mig"]


@export("nvmlDeviceSetMigMode", "gn", writes=True)
def set_mode(call: Call, device: Target, wanted: int) -> int:
    """Returns the activation status. On Ampere, success may mean only that the mode is pending."""
    card, needs_reset = device.card, mig.table(device.card)["needs_reset"]
    require(wanted <= 1, status.INVALID_ARGUMENT)
    changes = bool(wanted) != card["mig"]
    busy = card["processes"] or call.session.holds.held_by_others(card["uuid"])
    require(not (changes and (card["instances"] or (busy and not needs_reset))), status.IN_USE)
    card["pending_mig"] = bool(wanted)
    if changes and busy:
        return status.IN_USE
    if changes and needs_reset and not call.state["resettable"]:
        return status.RESET_REQUIRED
    card["mig"] = bool(wanted)
    return status.SUCCESS


def _profile(device: Target, profile_id: int, *, needs_mode: bool = True) -> Profile:
    require(device.card["mig"] or not needs_mode, status.NOT_SUPPORTED)
    for profile in mig.table(device.card)["profiles"]:
        if profile["id"] == profile_id:
            return profile
    raise Failure(status.INVALID_ARGUMENT)


def _describe(profile: Profile) -> dict[str, object]:
    return {
        "version": 0,  # the driver clears it
        "id": profile["id"],
        "name": f"MIG {profile['name']}",
        "isP2pSupported": 0,
        "sliceCount": profile["slices"],
        "instanceCount": profile["limit"],
        "multiprocessorCount": profile["multiprocessors"],
        "memorySizeMB": profile["memory"],
        "copyEngineCount": profile["engines"]["Copy"],
    } | {f"{engine.lower()}Count": count for engine, count in profile["engines"].items()}


@export("nvmlDeviceGetGpuInstanceProfileInfo nvmlDeviceGetGpuInstanceProfileInfoV", "gn")
def profile_by_index(call: Call, device: Target, index: int) -> dict[str, object]:
    require(index < _PROFILE_COUNT, status.INVALID_ARGUMENT)
    for profile in mig.table(device.card)["profiles"]:
        if profile["index"] == index:
            return _describe(profile)
    raise Failure(status.NOT_SUPPORTED)


@export("nvmlDeviceGetGpuInstanceProfileInfoByIdV", "gn")
def profile_by_id(call: Call, device: Target, profile_id: int) -> dict[str, object]:
    return _describe(_profile(device, profile_id, needs_mode=False))


@export("nvmlDeviceGetGpuInstancePossiblePlacements_v2", "gn")
def placements(call: Call, device: Target, profile_id: int) -> Listing:
    profile = _profile(device, profile_id, needs_mode=False)
    return Listing({"start": start, "size": profile["size"]} for start in profile["starts"])


@export("nvmlDeviceGetGpuInstanceRemainingCapacity", "gn")
def capacity(call: Call, device: Target, profile_id: int) -> int:
    return mig.remaining(device.card, _profile(device, profile_id))


def _start(placement: Any, size: int) -> int | None:
    if placement is None:
        return None
    require(placement.size == size, status.INVALID_ARGUMENT)
    return int(placement.start)


@export("nvmlDeviceCreateGpuInstance", "gn", writes=True)
@export("nvmlDeviceCreateGpuInstanceWithPlacement", "gnp", writes=True)
def create(call: Call, device: Target, profile_id: int, placement: Any = None) -> int:
    profile = _profile(device, profile_id)
    instance = mig.create_instance(device.card, profile, _start(placement, profile["size"]))
    return handle(GPU_INSTANCE, device.gpu, instance["serial"])


@export("nvmlGpuInstanceDestroy", "i", writes=True)
def destroy(call: Call, target: Target) -> None:
    require(not target.instance["computes"], status.IN_USE)
    target.card["instances"].remove(target.instance)


@export("nvmlDeviceGetGpuInstances", "gn")
def instances(call: Call, device: Target, profile_id: int) -> Listing:
    profile = _profile(device, profile_id)
    return Listing(
        handle(GPU_INSTANCE, device.gpu, instance["serial"])
        for instance in device.card["instances"]
        if instance["profile"] == profile
    )


@export("nvmlDeviceGetGpuInstanceById", "gn")
def instance_by_id(call: Call, device: Target, number: int) -> int:
    require(device.card["mig"], status.NOT_SUPPORTED)
    for instance in device.card["instances"]:
        if instance["id"] == number:
            return handle(GPU_INSTANCE, device.gpu, instance["serial"])
    raise Failure(status.NOT_FOUND)


@export("nvmlGpuInstanceGetInfo", "i")
def instance_info(call: Call, target: Target) -> dict[str, object]:
    instance = target.instance
    return {
        "device": handle(GPU, target.gpu),
        "id": instance["id"],
        "profileId": instance["profile"]["id"],
        "placement": {"start": instance["start"], "size": instance["profile"]["size"]},
    }


def _slices(target: Target, profile_id: int) -> int:
    require(profile_id < _COMPUTE_PROFILE_COUNT, status.INVALID_ARGUMENT)
    require(profile_id < len(mig.COMPUTE_PROFILES), status.NOT_SUPPORTED)
    slices = mig.COMPUTE_PROFILES[profile_id]
    require(mig.compute_starts(target.instance["profile"], slices), status.NOT_SUPPORTED)
    return slices


def _resources(target: Target, slices: int) -> dict[str, object]:
    profile = target.instance["profile"]
    return {
        "multiprocessorCount": mig.multiprocessors(target.card, profile, slices),
        "sharedCopyEngineCount": profile["engines"]["Copy"],
    } | {f"shared{engine}Count": count for engine, count in profile["engines"].items()}


@export("nvmlGpuInstanceGetComputeInstanceProfileInfo", "inn")
@export("nvmlGpuInstanceGetComputeInstanceProfileInfoV", "inn")
def compute_profile(call: Call, target: Target, index: int, engines: int) -> dict[str, object]:
    require(engines == 0, status.INVALID_ARGUMENT)
    profile, slices = target.instance["profile"], _slices(target, index)
    return _resources(target, slices) | {
        "id": index,
        "name": f"MIG {mig.device_name(profile, slices)}",
        "sliceCount": slices,
        "instanceCount": len(mig.compute_starts(profile, slices)),
    }


@export("nvmlGpuInstanceGetComputeInstancePossiblePlacements", "in")
def compute_placements(call: Call, target: Target, profile_id: int) -> Listing:
    slices = _slices(target, profile_id)
    starts = mig.compute_starts(target.instance["profile"], slices)
    return Listing({"start": start, "size": slices} for start in starts)


@export("nvmlGpuInstanceGetComputeInstanceRemainingCapacity", "in")
def compute_capacity(call: Call, target: Target, profile_id: int) -> int:
    return len(mig.free_compute_starts(target.instance, _slices(target, profile_id)))


@export("nvmlGpuInstanceCreateComputeInstance", "in", writes=True)
@export("nvmlGpuInstanceCreateComputeInstanceWithPlacement", "inp", writes=True)
def create_compute(call: Call, target: Target, profile_id: int, placement: Any = None) -> int:
    slices = _slices(target, profile_id)
    compute = mig.create_compute(target.card, target.instance, slices, _start(placement, slices))
    return handle(COMPUTE_INSTANCE, target.gpu, compute["serial"])


@export("nvmlComputeInstanceDestroy", "c", writes=True)
def destroy_compute(call: Call, target: Target) -> None:
    used = any(process["device"] == target.uuid for process in target.card["processes"])
    require(not used and not call.session.holds.held_by_others(target.uuid), status.IN_USE)
    target.instance["computes"].remove(target.compute)


@export("nvmlGpuInstanceGetComputeInstances", "in")
def computes(call: Call, target: Target, profile_id: int) -> Listing:
    slices = _slices(target, profile_id)
    return Listing(
        handle(COMPUTE_INSTANCE, target.gpu, compute["serial"])
        for compute in target.instance["computes"]
        if compute["slices"] == slices
    )


@export("nvmlGpuInstanceGetComputeInstanceById", "in")
def compute_by_id(call: Call, target: Target, number: int) -> int:
    for compute in target.instance["computes"]:
        if compute["id"] == number:
            return handle(COMPUTE_INSTANCE, target.gpu, compute["serial"])
    raise Failure(status.NOT_FOUND)


@export("nvmlComputeInstanceGetInfo_v2", "c")
def compute_info(call: Call, target: Target) -> dict[str, object]:
    compute = target.compute
    return {
        "device": handle(GPU, target.gpu),
        "gpuInstance": handle(GPU_INSTANCE, target.gpu, target.instance["serial"]),
        "id": compute["id"],
        "profileId": mig.COMPUTE_PROFILES.index(compute["slices"]),
        "placement": {"start": compute["start"], "size": compute["slices"]},
    }


@export("nvmlDeviceGetMaxMigDeviceCount", "g")
def max_devices(call: Call, device: Target) -> int:
    if not device.card["mig"]:
        return 0
    return max(profile["slices"] for profile in mig.table(device.card)["profiles"])


@export("nvmlDeviceGetMigDeviceHandleByIndex", "gn")
def device_by_index(call: Call, device: Target, index: int) -> int:
    mig.table(device.card)
    devices = mig.devices(device.card)
    require(index < len(devices), status.NOT_FOUND)
    return handle(MIG_DEVICE, device.gpu, devices[index][1]["serial"])


@export("nvmlDeviceIsMigDeviceHandle", "d")
def is_mig_device(call: Call, device: Target) -> bool:
    return device.kind == MIG_DEVICE


@export("nvmlDeviceGetDeviceHandleFromMigDeviceHandle", "m")
def parent(call: Call, device: Target) -> int:
    return handle(GPU, device.gpu)


@export("nvmlDeviceGetGpuInstanceId", "m")
def instance_id(call: Call, device: Target) -> int:
    return device.instance["id"]


@export("nvmlDeviceGetComputeInstanceId", "m")
def compute_id(call: Call, device: Target) -> int:
    return device.compute["id"]


@export("nvmlDeviceGetAttributes_v2", "d")
def attributes(call: Call, device: Target) -> dict[str, object]:
    require(device.kind == MIG_DEVICE, status.NOT_SUPPORTED)
    profile, slices = device.instance["profile"], device.compute["slices"]
    return _resources(device, slices) | {
        "gpuInstanceSliceCount": profile["slices"],
        "computeInstanceSliceCount": slices,
        "memorySizeMB": profile["memory"],
    }
