"""The values that the plan, the actuator and the checkpoint of a GPU reset share."""

from typing import Literal

from msgspec import Struct

from gpuyard.api.mig import MigConfig
from gpuyard.api.repair import ResetState
from gpuyard.host.driver import DriverFiles
from gpuyard.model.hardware import Card

# The steps of a reset, in order. Only `reset` is not safe to repeat.
ResetStep = Literal[
    "wait",  # Withdraw the card's devices, and wait until no pod or process has the card open.
    "detach",  # Restart the NVML child without the card, and read the persistence mode.
    "disable-persistence",
    "reset",
    "restore-persistence",
    "attach",  # Restart the NVML child with the card, and read the card's health.
    "done",
]


class ResetRecord(Struct, frozen=True, kw_only=True):
    """The progress of the last request to reset one card, as stored in the checkpoint."""

    id: str
    step: ResetStep = "wait"
    # When the step began, in Unix seconds, and in which boot.
    since: float = 0.0
    boot_id: str = ""
    # The state to report once the step is `done`.
    outcome: ResetState = "Failed"
    message: str = ""
    # Whether persistence mode was on, and has yet to be turned on again.
    restore_persistence: bool = False
    # The card's MIG config before the reset, until the card has that config again.
    mig_config: MigConfig | None = None
    # Whether the driver showed a fault before the reset, and whether the agent was stopped during
    # the reset. Together they tell afterwards whether an interrupted reset took place.
    showed_fault: bool = False
    interrupted: bool = False


class ResetAction(Struct, frozen=True):
    """A step of a reset that the actuator is to take now."""

    record: ResetRecord
    card: Card
    driver_files: DriverFiles | None


class StepProgress(Struct, frozen=True):
    """How far the actuator has come with one step."""

    request_id: str
    step: ResetStep
    state: Literal["Running", "Succeeded", "Refused", "Failed"] = "Running"
    # What the step waits for, or why it did not succeed.
    message: str = ""
    # The result of the step `detach`.
    persistence_mode: bool = False
