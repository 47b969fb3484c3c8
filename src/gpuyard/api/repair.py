"""The parts of a GpuNode through which the agent and the controller repair a faulty GPU."""

from typing import Annotated, Literal

from gpuyard.api.meta import Model, doc
from gpuyard.api.mig import Name

# The condition on a Node that says whether all of its GPUs are free of faults.
GPU_HEALTHY = "GpuHealthy"
# A GPU has at most one active fault of its own, and one for each of its MIG devices.
MAX_ACTIVE_FAULTS = 16
MAX_RECENT_FAULTS = 10

_REPAIR_REBOOT = "repair-"

Remedy = Literal["retest", "reset", "reboot", "service"]
ResetState = Literal["Waiting", "Running", "Succeeded", "Refused", "Failed"]


def repair_reboot_id(boot_id: str) -> str:
    """Returns the `spec.approvedReboot` that lets the agent end this boot to repair a GPU.

    The approval names the boot, so that it cannot cause a second reboot.
    """
    return f"{_REPAIR_REBOOT}{boot_id}"


def is_repair_reboot(approved_reboot: str) -> bool:
    """Returns whether a `spec.approvedReboot` is for a repair, and not for a MIG mode."""
    return approved_reboot.startswith(_REPAIR_REBOOT)


class FaultStatus(Model, frozen=True, kw_only=True):
    """A fault that keeps a GPU, or one of its MIG devices, out of service."""

    reason: Annotated[Name, doc("The fault, as one CamelCase word, such as Xid48.")]
    since: Annotated[int, doc("When the fault began, in Unix seconds by the node's clock.")]
    needs: Annotated[
        Remedy,
        doc(
            "What the device needs now. `retest`: only the CUDA check, which the agent runs when "
            "the signal has ended and the device is idle. `reset`: a reset of the GPU. `reboot`: a "
            "reboot of the node. `service`: a person, and then `gpuyard gpu release`."
        ),
    ]
    ended_work: Annotated[
        bool, doc("Whether the fault has ended the CUDA work that was running on the device.")
    ] = False
    mig_device: Annotated[
        Name, doc("The UUID of the MIG device that the fault is limited to. Absent for a GPU.")
    ] = ""


class FaultRecord(Model, frozen=True, kw_only=True):
    """A fault that a GPU or one of its MIG devices has had."""

    reason: Annotated[Name, doc("The fault, as one CamelCase word, such as Xid48.")]
    time: Annotated[int, doc("When the fault began, in Unix seconds by the node's clock.")]


class ResetRequest(Model, frozen=True, kw_only=True):
    """The permission to reset one GPU once. Removing it cancels a reset that has not begun."""

    id: Annotated[Name, doc("Identifies the request. The agent acts once for each ID.")]
    by: Annotated[
        str, doc("The user who ran `gpuyard gpu reset`. Absent if the controller asks.")
    ] = ""


class ResetStatus(Model, frozen=True, kw_only=True):
    """The progress of the last request to reset a GPU."""

    id: Annotated[Name, doc("The ID of the request in `spec.approvedResets`.")]
    state: Annotated[
        ResetState,
        doc(
            "Waiting: a pod or a process has the GPU open. Succeeded: the driver has reset the "
            "GPU, which still has to pass the CUDA check. Refused: the driver or the machine does "
            "not allow the reset. Failed: the reset began and did not complete."
        ),
    ]
    message: Annotated[str, doc("What the reset waits for, or why it did not succeed.")] = ""
