"""In the NVML child: a thread that waits for the driver's events and writes them to the parent."""

import ctypes
import os
import sys
import threading
import time
from functools import cache
from typing import Any

import msgspec
import pynvml as nvml

from gpuyard.host.nvml.handles import handle, optional
from gpuyard.model.health import DriverEvent

_BASIC_TYPES = {
    "Xid": nvml.nvmlEventTypeXidCriticalError,
    "DoubleBitEcc": nvml.nvmlEventTypeDoubleBitEccError,
}
# Newer drivers have these too. They carry no Xid, and prompt a look at the GPU.
_ALL_TYPES = _BASIC_TYPES | {
    "GpuUnavailable": nvml.nvmlEventTypeGpuUnavailableError,
    "GpuRecoveryAction": nvml.nvmlEventTypeGpuRecoveryAction,
    "DramRetirementFailure": nvml.nvmlEventTypeDramRetirementFailure,
}
_WHOLE_CARD = 0xFFFFFFFF
_WAIT_MILLISECONDS = 1000

_addresses: dict[int | None, str] = {}


@cache
def watch(address: str) -> list[str]:
    """Registers for a GPU's health events, once in each child, and returns the names of those."""
    card = handle(address)
    _addresses[_identity(card)] = address
    supported = optional(nvml.nvmlDeviceGetSupportedEventTypes, card) or 0
    # A call that is refused registers none of its types, which must not cost the Xid events.
    for wanted in (_ALL_TYPES, _BASIC_TYPES):
        types = {name: bit for name, bit in wanted.items() if bit & supported}
        if types and optional(_register, card, sum(types.values())):
            return list(types)
    return []


def _register(card: Any, types: int) -> bool:
    nvml.nvmlDeviceRegisterEvents(card, types, _event_set())
    return True


@cache
def start() -> None:
    """Starts the thread, once. The child's only argument is the event pipe's file descriptor."""
    threading.Thread(target=_relay, args=(_event_set(), int(sys.argv[1])), daemon=True).start()


@cache
def _event_set() -> Any:
    return nvml.nvmlEventSetCreate()


def _identity(card: Any) -> int | None:
    # Asking a card for its address would fail just when it matters: once it is lost.
    return ctypes.cast(card, ctypes.c_void_p).value


def _relay(event_set: Any, pipe: int) -> None:
    failing = False
    while True:
        try:
            _send(pipe, _event(nvml.nvmlEventSetWait_v2(event_set, _WAIT_MILLISECONDS)))
            failing = False
        except nvml.NVMLError_Timeout:
            failing = False
        except nvml.NVMLError:
            # A lost card can fail the wait itself, at once and every time.
            if not failing:
                _send(pipe, DriverEvent(""))
            failing = True
            time.sleep(0.25)


def _event(data: Any) -> DriverEvent:
    address = _addresses.get(_identity(data.device), "")
    if data.eventType != nvml.nvmlEventTypeXidCriticalError:
        return DriverEvent(address)
    if data.gpuInstanceId == _WHOLE_CARD:
        return DriverEvent(address, data.eventData)
    compute = None if data.computeInstanceId == _WHOLE_CARD else data.computeInstanceId
    return DriverEvent(address, data.eventData, data.gpuInstanceId, compute)


def _send(pipe: int, event: DriverEvent) -> None:
    os.write(pipe, msgspec.json.encode(event) + b"\n")
