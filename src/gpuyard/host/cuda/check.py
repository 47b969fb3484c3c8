"""Runs the CUDA check on one GPU or MIG device, and interprets the outcome."""

from collections.abc import Mapping
from typing import Literal

from gpuyard.host.child import python_module, run_with_deadline
from gpuyard.model.hardware import Problem

SECONDS = 60.0
FAILED = "ValidationFailed"

# One kernel needs one work queue. A context with the usual eight is slower to create and destroy.
_SETTINGS = {"CUDA_CACHE_DISABLE": "1", "CUDA_DEVICE_MAX_CONNECTIONS": "1"}
_OUT_OF_MEMORY = "2"
_DEVICE_UNAVAILABLE = "46"
_SYSTEM_NOT_READY = "802"


async def check(
    uuid: str, environment: Mapping[str, str], seconds: float = SECONDS
) -> Literal["Passed", "Simulated"] | Problem:
    """Adds two vectors on the device `uuid`, in a child process with `environment` added.

    Returns "Passed", "Simulated" if the GPU simulator stood in for CUDA, or the device's problem.
    """
    command = python_module("gpuyard.host.cuda.vector_add")
    variables = {**environment, **_SETTINGS, "CUDA_VISIBLE_DEVICES": uuid}
    try:
        finished = await run_with_deadline(command, seconds, variables)
    except TimeoutError:
        return _failed(uuid, f"it did not finish within {seconds:g} s")
    except OSError as error:
        return Problem(
            "CheckNotStarted", f"The CUDA check could not start: {error}.", transient=True
        )
    match finished.output.strip().rpartition("\n")[2].split():
        case ["passed"]:
            return "Passed"
        case ["simulated"]:
            return "Simulated"
        case ["wrong", count]:
            return _failed(uuid, f"{count} sums were wrong")
        case ["error", code, *_] if code == _SYSTEM_NOT_READY:
            return Problem(
                "FabricNotReady",
                "CUDA is waiting for the NVSwitch fabric. If this lasts, check that "
                "nvidia-fabricmanager runs on the node, in the driver's version.",
                transient=True,
            )
        case ["error", code, *_] if code in (_OUT_OF_MEMORY, _DEVICE_UNAVAILABLE):
            return Problem(
                "GpuBusy",
                f"{uuid} has no room for the CUDA check. If this lasts, look at its processes "
                "and compute mode with `nvidia-smi`.",
                transient=True,
            )
        case ["error", code, function, *name]:
            return _failed(uuid, " ".join([function, "returned", code, *name]))
        case _:
            return _failed(uuid, finished.error_summary)


def _failed(uuid: str, cause: str) -> Problem:
    return Problem(
        FAILED,
        f"A CUDA vector add failed on {uuid}: {cause}. Look for Xid lines in the node's `dmesg`.",
    )
