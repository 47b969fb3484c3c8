"""What every module of the NVML child starts from."""

from collections.abc import Callable
from typing import Any

import pynvml as nvml


def handle(address: str) -> Any:
    return nvml.nvmlDeviceGetHandleByPciBusId(address)


def optional(function: Callable[..., Any], *arguments: object) -> Any:
    """The function's result, or None where this card, driver or user cannot have one."""
    try:
        return function(*arguments)
    except (
        nvml.NVMLError_NotSupported,
        nvml.NVMLError_FunctionNotFound,
        nvml.NVMLError_InvalidArgument,
        nvml.NVMLError_NoPermission,
    ):
        return None
