"""In the NVML child: polls a GPU's health signals into a `HealthSample`.

This module only reads. `model/health.py` decides which values are faults, and lists the steps for
adding a signal. Wrap each NVML call in `optional`, so that a GPU without the signal gives None.
"""

import ctypes
from contextlib import suppress
from typing import Any, Literal

import pynvml as nvml

from gpuyard.host.nvml.handles import handle, optional
from gpuyard.model.health import HealthSample, RecoveryAction

# By their values in nvml.h. Older releases of nvidia-ml-py have no names for the last three.
_RECOVERY_ACTIONS: dict[int, RecoveryAction] = {
    0: "none",
    1: "reset",
    2: "reboot",
    3: "drain-p2p",
    4: "drain-and-reset",
    5: "recover-imex-domain",
    6: "bus-reset",
    7: "reboot",
}
_LOW_POWER_STATES = range(nvml.NVML_PSTATE_5, nvml.NVML_PSTATE_15 + 1)


def read(address: str) -> HealthSample:
    """Returns the current health signals of the GPU at a PCI address."""
    card = handle(address)
    # This call raises for a lost GPU. NVML answers many of the others from its cache.
    optional(nvml.nvmlDeviceGetMemoryInfo, card)
    pending, failed = _remaps(card)
    # The width is read between two looks at the power state, which may change at any moment.
    low_power = _in_low_power_state(card)
    width = optional(nvml.nvmlDeviceGetCurrPcieLinkWidth, card)
    widest = optional(nvml.nvmlDeviceGetMaxPcieLinkWidth, card)
    links = _nvlinks(card)
    # MIG mode turns a card's NVLinks off, and suspends its registration with the fabric.
    if links and _in_mig_mode(card):
        links = []
    down = tuple(link for link, up in enumerate(links) if not up)
    return HealthSample(
        uncorrectable_ecc=optional(
            nvml.nvmlDeviceGetTotalEccErrors,
            card,
            nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
            nvml.NVML_VOLATILE_ECC,
        ),
        remap_pending=pending,
        remap_failed=failed,
        pcie_width=width or None,
        low_power=low_power or (width != widest and _in_low_power_state(card)),
        nvlinks_down=down if links else None,
        has_nvswitch=any(links) and _leads_to_switch(card, links.index(True)),
        # A card that was passed through without its NVLinks has no fabric to wait for.
        fabric=_fabric(card) if links else None,
        slowdown=_slowdown(card),
        recovery_action=_recovery_action(card),
    )


def _recovery_action(card: Any) -> RecoveryAction | None:
    fields = optional(
        nvml.nvmlDeviceGetFieldValues, card, [nvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION]
    )
    if not fields or fields[0].nvmlReturn:
        return None
    # A newer driver's action takes the GPU out of service, and spares its running work.
    return _RECOVERY_ACTIONS.get(fields[0].value.uiVal, "drain-and-reset")


def _remaps(card: Any) -> tuple[bool | None, bool | None]:
    """Returns whether a row remapping (or page retirement) is pending, and whether one failed."""
    if rows := optional(nvml.nvmlDeviceGetRemappedRows, card):
        return bool(rows[2]), bool(rows[3])
    pending = optional(nvml.nvmlDeviceGetRetiredPagesPendingStatus, card)
    return None if pending is None else bool(pending), None


def _in_low_power_state(card: Any) -> bool:
    return optional(nvml.nvmlDeviceGetPerformanceState, card) in _LOW_POWER_STATES


def _in_mig_mode(card: Any) -> bool:
    return any(optional(nvml.nvmlDeviceGetMigMode, card) or ())


def _nvlinks(card: Any) -> list[bool]:
    """Returns whether each of the GPU's NVLinks is up."""
    links = []
    for link in range(nvml.NVML_NVLINK_MAX_LINKS):
        state = optional(nvml.nvmlDeviceGetNvLinkState, card, link)
        if state is None:
            break
        # Any other state is up, or asleep to save power.
        links.append(state != nvml.NVML_FEATURE_DISABLED)
    return links


def _leads_to_switch(card: Any, link: int) -> bool:
    kind = optional(nvml.nvmlDeviceGetNvLinkRemoteDeviceType, card, link)
    return bool(kind == nvml.NVML_NVLINK_DEVICE_TYPE_SWITCH)


def _fabric(card: Any) -> Literal["starting", "ready", "degraded", "failed"] | None:
    fabric, health_mask = _fabric_info(card)
    if fabric.state == nvml.NVML_GPU_FABRIC_STATE_NOT_SUPPORTED:
        return None
    if fabric.state != nvml.NVML_GPU_FABRIC_STATE_COMPLETED:
        return "starting"
    if fabric.status == nvml.NVML_ERROR_NOT_SUPPORTED:
        return "degraded"  # The GPU belongs to a fabric, and the driver has given up its links.
    if fabric.status:
        return "failed"
    bandwidth = health_mask >> nvml.NVML_GPU_FABRIC_HEALTH_MASK_SHIFT_DEGRADED_BW & 0x3
    route = health_mask >> nvml.NVML_GPU_FABRIC_HEALTH_MASK_SHIFT_ROUTE_UNHEALTHY & 0x3
    degraded = (
        bandwidth == nvml.NVML_GPU_FABRIC_HEALTH_MASK_DEGRADED_BW_TRUE
        or route == nvml.NVML_GPU_FABRIC_HEALTH_MASK_ROUTE_UNHEALTHY_TRUE
    )
    return "degraded" if degraded else "ready"


def _fabric_info(card: Any) -> tuple[Any, int]:
    """Returns the fabric's state and health bits. Older drivers have only the call without them."""
    fabric = nvml.c_nvmlGpuFabricInfo_v2_t()
    with suppress(nvml.NVMLError_ArgumentVersionMismatch):
        if optional(nvml.nvmlDeviceGetGpuFabricInfoV, card, ctypes.byref(fabric)) is not None:
            return fabric, fabric.healthMask
    fabric = nvml.c_nvmlGpuFabricInfo_t()
    optional(nvml.nvmlDeviceGetGpuFabricInfo, card, ctypes.byref(fabric))
    return fabric, 0


def _slowdown(card: Any) -> Literal["none", "thermal", "power-brake"] | None:
    # The newer name of this call is missing before driver 535.
    reasons = optional(nvml.nvmlDeviceGetCurrentClocksThrottleReasons, card)
    if reasons is None:
        return None
    # The general HwSlowdown bit also shows during a change of clocks, so it proves nothing.
    if reasons & nvml.nvmlClocksEventReasonHwThermalSlowdown:
        return "thermal"
    return "power-brake" if reasons & nvml.nvmlClocksEventReasonHwPowerBrakeSlowdown else "none"
