"""In the NVML child: helpers for getting a GPU's handle, and for calls that may be unsupported."""

from collections.abc import Callable
from typing import Any

import pynvml as nvml


def start_without_attaching() -> None:
    """Starts NVML with every GPU closed. It then knows the driver's version, and finds no GPU."""
    nvml.nvmlInitWithFlags(nvml.NVML_INIT_FLAG_NO_ATTACH)


def handle(address: str) -> Any:
    """Returns the NVML handle of the GPU at a PCI address."""
    return nvml.nvmlDeviceGetHandleByPciBusId(address)


def optional(function: Callable[..., Any], *arguments: object) -> Any:
    """Calls an NVML function.

    Returns None if this GPU, driver or user does not support the call.
    """
    try:
        return function(*arguments)
    except (
        nvml.NVMLError_NotSupported,
        nvml.NVMLError_FunctionNotFound,
        nvml.NVMLError_InvalidArgument,
        nvml.NVMLError_NoPermission,
    ):
        return None
