"""The parts of a GpuNode through which the agent and the controller repair a faulty GPU."""

from typing import Annotated, Literal

from gpuyard.api.meta import Model, doc
from gpuyard.api.mig import Name

# The condition on a Node that says whether all of its GPUs are free of faults.
GPU_HEALTHY = "GpuHealthy"
# A GPU has at most one active fault of its own, and one for each of its MIG devices.
MAX_ACTIVE_FAULTS = 16
MAX_RECENT_FAULTS = 10

# The start of the IDs of the resets and reboots that the controller approves for a repair.
REPAIR_PREFIX = "repair-"

Remedy = Literal["retest", "reset", "reboot", "service"]
ResetState = Literal["Waiting", "Running", "Succeeded", "Refused", "Failed"]
RepairStep = Literal[
    # The policy, a quarantine or the read-only marker forbids repair.
    "NotAllowed",
    # The node is down, has no agent, or is in maintenance.
    "Suspended",
    # The fault alarm holds back an eviction or a reboot.
    "Paused",
    "Evicting",
    # A pod that is not evicted holds the GPU, or something blocks the drain before a reboot.
    "WaitingForPods",
    # The agent needs no help: it runs the CUDA check when the signal has ended.
    "Retesting",
    "Resetting",
    "Draining",
    "Rebooting",
    # A reset or a reboot is done, and the GPU is not back yet.
    "Verifying",
    "Failed",
    "Recovered",
]


def repair_reboot_id(boot_id: str) -> str:
    """Returns the `spec.approvedReboot` that lets the agent end this boot to repair a GPU.

    The approval names the boot, so that it cannot cause a second reboot.
    """
    return f"{REPAIR_PREFIX}{boot_id}"


def is_repair_reboot(approved_reboot: str) -> bool:
    """Returns whether a `spec.approvedReboot` is for a repair, and not for a MIG mode."""
    return approved_reboot.startswith(REPAIR_PREFIX)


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


class RepairRecord(Model, frozen=True, kw_only=True):
    """The controller's progress in repairing one GPU. Times are in Unix seconds."""

    step: Annotated[
        RepairStep,
        doc(
            "What the repair is doing or waiting for. Failed: the GPU stays out of service, and a "
            "GpuPool replaces the node. A Recovered record is kept for a day, for its limits."
        ),
    ]
    since: Annotated[int, doc("When the step began.")]
    fault_since: Annotated[int, doc("When the latest fault began, by the node's clock.")] = 0
    noticed_at: Annotated[int, doc("When the controller first saw that fault.")] = 0
    reset_id: Annotated[Name, doc("The ID of this repair's reset, once it is approved.")] = ""
    boot_id: Annotated[Name, doc("The boot that this repair's reboot ends, once approved.")] = ""
    failure: Annotated[str, doc("Why this repair's last reset or reboot did not succeed.")] = ""
    resets: Annotated[
        tuple[int, ...], doc("When the controller approved the GPU's last resets, for any fault.")
    ] = ()
    rebooted_at: Annotated[int, doc("When the controller last approved a reboot for the GPU.")] = 0
