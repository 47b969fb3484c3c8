"""In the NVML child: reads a GPU's MIG partitions, and performs the steps of `planner.mig.steps`.

The parent repeats a call if the child dies, so a write that finds its work done does nothing.
"""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import pynvml as nvml

from gpuyard.api.mig import Instance, Profile, Slice
from gpuyard.host.nvml.handles import handle, optional
from gpuyard.model.profiles import UNPLACED, derived_name, parse, slice_name

# More than any list of profiles, placements or instances that NVML fills.
_MAX_ITEMS = 64

# Cached profiles, by PCI address and MIG mode. Some GPUs report profiles only while MIG is on.
_tables: dict[tuple[str, bool], tuple[Profile, ...]] = {}


def profiles(address: str, enabled: bool, memory_bytes: int) -> tuple[Profile, ...]:
    """Returns the MIG profiles that a GPU supports."""
    if (address, enabled) not in _tables:
        try:
            _tables[address, enabled] = tuple(_read_profiles(handle(address), memory_bytes))
        except nvml.NVMLError as error:
            # With MIG off, a GPU is usable without its profiles, whichever error the driver gives.
            if enabled or isinstance(error, nvml.NVMLError_GpuIsLost):
                raise
            return ()
    return _tables[address, enabled]


def _read_profiles(card: Any, memory_bytes: int) -> Iterator[Profile]:
    for index, info in _enumerated(
        nvml.NVML_GPU_INSTANCE_PROFILE_COUNT,
        lambda index, version: nvml.nvmlDeviceGetGpuInstanceProfileInfo(card, index, version),
    ):
        reported_name = getattr(info, "name", "").removeprefix("MIG ")
        places = _listed(
            nvml.nvmlDeviceGetGpuInstancePossiblePlacements,
            nvml.c_nvmlGpuInstancePlacement_t,
            card,
            info.id,
        )
        yield Profile(
            name=reported_name
            or derived_name(info.sliceCount, info.memorySizeMB, memory_bytes, index),
            id=info.id,
            compute_slices=info.sliceCount,
            size=places[0].size if places else 0,
            starts=tuple(sorted(place.start for place in places)),
            max_count=info.instanceCount,
            memory_mib=info.memorySizeMB,
            multiprocessors=info.multiprocessorCount,
            copy_engines=info.copyEngineCount,
            decoders=info.decoderCount,
            encoders=info.encoderCount,
            jpeg_engines=info.jpegCount,
            ofa_engines=info.ofaCount,
        )


def _enumerated(known: int, describe: Callable[[int, int], Any]) -> Iterator[tuple[int, Any]]:
    """Yields the index and description of each supported member of an NVML enum.

    `known` is the number of members that nvidia-ml-py knows. A newer driver may have more.
    """
    version = 2
    for index in range(_MAX_ITEMS):
        try:
            try:
                yield index, describe(index, version)
            except nvml.NVMLError_FunctionNotFound:
                version = 1
                yield index, describe(index, version)
        except (nvml.NVMLError_NotSupported, nvml.NVMLError_NoPermission):
            continue
        except nvml.NVMLError_InvalidArgument:
            if index >= known:
                return


def _listed(function: Callable[..., Any], kind: Any, *arguments: object) -> list[Any]:
    items, count = (kind * _MAX_ITEMS)(), ctypes.c_uint(_MAX_ITEMS)
    if optional(function, *arguments, items, ctypes.byref(count)) is None:
        return []
    return list(items[: count.value])


def instances(card: Any, table: tuple[Profile, ...], memory_bytes: int) -> tuple[Instance, ...]:
    """Returns a GPU's instances in placement order.

    NVML reports placements, and instances with no MIG device, only to root.
    """
    inside = defaultdict(list)
    for device in devices(card):
        inside[nvml.nvmlDeviceGetGpuInstanceId(device)].append(device)
    places = {
        info.id: (profile.name, info.placement.start, info.placement.size)
        for profile in table
        for _, info in _instances(card, profile.id)
    }
    for number in inside.keys() - places.keys():
        name = _profile_of(inside[number][0], memory_bytes)
        places[number] = name, UNPLACED, next((p.size for p in table if p.name == name), 0)
    found = (
        Instance(
            id=number,
            profile=name,
            start=start,
            size=size,
            slices=tuple(_slice(device, name) for device in inside[number]),
        )
        for number, (name, start, size) in places.items()
    )
    return tuple(sorted(found, key=lambda each: (each.start, each.id)))


def devices(card: Any) -> Iterator[Any]:
    """Yields the handles of a GPU's MIG devices, whose indices can have gaps."""
    for index in range(optional(nvml.nvmlDeviceGetMaxMigDeviceCount, card) or 0):
        try:
            if device := optional(nvml.nvmlDeviceGetMigDeviceHandleByIndex, card, index):
                yield device
        except nvml.NVMLError_NotFound:
            continue


def _instances(card: Any, profile_id: int) -> list[tuple[Any, Any]]:
    found = _listed(nvml.nvmlDeviceGetGpuInstances, nvml.c_nvmlGpuInstance_t, card, profile_id)
    return [(each, nvml.nvmlGpuInstanceGetInfo(each)) for each in found]


def _profile_of(device: Any, memory_bytes: int) -> str:
    if shape := parse(nvml.nvmlDeviceGetName(device).rpartition("MIG ")[2]):
        return shape.profile
    attributes = nvml.nvmlDeviceGetAttributes(device)
    return derived_name(attributes.gpuInstanceSliceCount, attributes.memorySizeMB, memory_bytes)


def _slice(device: Any, profile: str) -> Slice:
    attributes = nvml.nvmlDeviceGetAttributes(device)
    return Slice(
        uuid=nvml.nvmlDeviceGetUUID(device),
        name=slice_name(profile, attributes.computeInstanceSliceCount),
        id=nvml.nvmlDeviceGetComputeInstanceId(device),
        compute_slices=attributes.computeInstanceSliceCount,
        multiprocessors=attributes.multiprocessorCount,
    )


def set_mode(address: str, enabled: bool) -> str:
    """Sets the MIG mode. Returns the kind of error that kept it from taking effect, or ""."""
    activation = nvml.nvmlDeviceSetMigMode(handle(address), int(enabled))
    kind = type(nvml.NVMLError(activation)).__name__.removeprefix("NVMLError_")
    return kind if activation else ""


def create_instance(address: str, profile_id: int, start: int, size: int) -> None:
    """Creates a GPU instance at memory slice `start`, unless that instance exists."""
    card = handle(address)
    if not _instance_at(card, profile_id, start):
        place = nvml.c_nvmlGpuInstancePlacement_t(start, size)
        nvml.nvmlDeviceCreateGpuInstanceWithPlacement(card, profile_id, ctypes.byref(place))


def destroy_instance(address: str, profile_id: int, start: int) -> None:
    """Destroys the GPU instance of a profile at memory slice `start`, if it exists."""
    if instance := _instance_at(handle(address), profile_id, start):
        nvml.nvmlGpuInstanceDestroy(instance)


def create_slice(address: str, profile_id: int, start: int, size: int, count: int) -> None:
    """Creates a MIG device of `size` compute slices, unless the instance has `count` of them."""
    instance = _instance_at(handle(address), profile_id, start)
    if not instance:
        raise nvml.NVMLError(nvml.NVML_ERROR_NOT_FOUND)
    shared = nvml.NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED
    supported = _enumerated(
        nvml.NVML_COMPUTE_INSTANCE_PROFILE_COUNT,
        lambda index, version: nvml.nvmlGpuInstanceGetComputeInstanceProfileInfo(
            instance, index, shared, version
        ),
    )
    kinds = [info for _, info in supported if info.sliceCount == size]
    if not kinds:
        raise nvml.NVMLError(nvml.NVML_ERROR_NOT_SUPPORTED)
    listing, item = nvml.nvmlGpuInstanceGetComputeInstances, nvml.c_nvmlComputeInstance_t
    if sum(len(_listed(listing, item, instance, kind.id)) for kind in kinds) < count:
        # There are two profiles with one compute slice. Only the larger fills a GPU instance that
        # has double memory, such as 1g.20gb.
        kind = max(kinds, key=lambda kind: (kind.instanceCount, kind.multiprocessorCount))
        nvml.nvmlGpuInstanceCreateComputeInstance(instance, kind.id)


def destroy_slice(address: str, uuid: str) -> None:
    """Destroys a MIG device, if it exists."""
    card = handle(address)
    for device in devices(card):
        if nvml.nvmlDeviceGetUUID(device) == uuid:
            number = nvml.nvmlDeviceGetComputeInstanceId(device)
            instance = nvml.nvmlDeviceGetGpuInstanceById(
                card, nvml.nvmlDeviceGetGpuInstanceId(device)
            )
            nvml.nvmlComputeInstanceDestroy(
                nvml.nvmlGpuInstanceGetComputeInstanceById(instance, number)
            )
            return


def _instance_at(card: Any, profile_id: int, start: int) -> Any:
    found = _instances(card, profile_id)
    return next((instance for instance, info in found if info.placement.start == start), None)
