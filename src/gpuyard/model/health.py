"""Decides which health signals of a GPU are faults, and how the GPU recovers from each fault.

The driver gives two kinds of signal. It pushes events, such as Xids, which `model/xids.py`
classifies. Everything else is polled into a `HealthSample`. To add a polled signal:

1. Add a field to `HealthSample`. Give it a default, because the agent's state file stores samples.
2. Fill the field from NVML in `host/nvml/health.py`.
3. Write a rule here that returns a `Fault`, like `_slowdown`, and list the rule in `faults`.
4. Let the simulator raise the signal (`sandbox/simulator/faults.py` and `simulator/nvml/`), test
   it in `tests/unit/host/test_health_signals.py`, and add the fault's reason to docs/health.md.

The agent needs no change: it withdraws, reports and retests a GPU for any `Fault`.
"""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from gpuyard.model.xids import CATALOGUE, CLEARED_BY_CUDA_CHECK, Kind

# What a faulty GPU needs before it returns to service: only to pass the CUDA check, to be reset
# and then pass the check, or to be serviced and released with `gpuyard gpu release`.
Recovery = Literal["retest", "reset", "service"]

RESET_NEEDED = "ResetNeeded"

_NEXT_STEP: dict[Recovery, str] = {
    "retest": "The GPU is tested again once idle. If that fails, reset it or reboot the node.",
    "reset": "Reset the GPU once it is idle, or reboot the node.",
    "service": "Have the GPU serviced, and give the vendor the output of nvidia-bug-report.sh.",
}


class Xid(Struct, frozen=True):
    """An error code of the driver, with its description and its kind from `model/xids.py`."""

    code: int
    name: str
    kind: Kind


class Fault(Struct, frozen=True):
    """A health signal that takes a GPU or MIG device out of service.

    `reason` is one CamelCase word that users see. `message` gives the cause and the next step.
    """

    reason: str
    message: str
    recovery: Recovery
    # True for a state that should end without help, which is not recorded in the fault history.
    transient: bool = False


class DriverEvent(Struct, frozen=True):
    """An event that the driver pushed, such as an Xid.

    An event with no `xid`, such as a double-bit ECC error, only says that a new `HealthSample` is
    worth reading. `address` is empty if the driver did not name the GPU. The instance IDs are None
    unless the event is confined to one MIG instance.
    """

    address: str
    xid: int | None = None
    gpu_instance: int | None = None
    compute_instance: int | None = None


class HealthSample(Struct, frozen=True, kw_only=True):
    """The polled health signals of a GPU at one moment. A signal that it lacks is None."""

    # The number of uncorrectable ECC errors since the driver was loaded or the GPU was reset.
    uncorrectable_ecc: int | None = None
    # The remapping of a bad memory row or, before Ampere, the retirement of a page.
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    pcie_width: int | None = None
    # Whether the GPU is in a low power state, in which it may narrow its own PCIe link.
    low_power: bool = field(default=False, name="resting")
    nvlinks_down: tuple[int, ...] | None = None
    # Whether the GPU's NVLinks lead to NVSwitches, and not straight to other GPUs.
    has_nvswitch: bool = field(default=False, name="switched")
    fabric: Literal["starting", "ready", "failed"] | None = None
    slowdown: Literal["none", "thermal", "power-brake"] | None = None
    # Whether the driver asks for a reset or a reboot. Drivers before 570 cannot say.
    reset_needed: bool | None = None


def classify(xid: int) -> Xid:
    """Looks up an Xid. An unknown code counts as a fault until the GPU passes the CUDA check."""
    name, kind = CATALOGUE.get(xid, ("unknown error", "reset"))
    return Xid(xid, name, kind)


def xid_fault(code: int) -> Fault | None:
    """Returns the fault that an Xid means, or None if the Xid does not affect the GPU's health."""
    xid = classify(code)
    if xid.kind == "application" or xid.kind == "harmless":
        return None
    recovery: Recovery = xid.kind
    if code in CLEARED_BY_CUDA_CHECK or code not in CATALOGUE:
        recovery = "retest"
    return _fault(f"Xid{code}", f"The driver reported Xid {code}: {xid.name}.", recovery)


def faults(sample: HealthSample, baseline: HealthSample) -> list[Fault]:
    """Returns the faults that a sample shows, the most serious first and transient faults last.

    PCIe and NVLink faults are relative to `baseline`, which has the best links that this GPU has
    had.
    """
    found = (
        *_memory(sample),
        _fabric(sample) or _nvlinks(sample, baseline),
        _pcie(sample, baseline),
        _slowdown(sample),
        _reset(sample),
    )
    return sorted((fault for fault in found if fault), key=lambda fault: fault.transient)


def next_baseline(baseline: HealthSample, sample: HealthSample) -> HealthSample:
    """Returns the next baseline: `baseline`, with any link that is better in `sample`."""
    down = baseline.nvlinks_down if sample.nvlinks_down is None else sample.nvlinks_down
    if down and baseline.nvlinks_down is not None:
        down = tuple(link for link in down if link in baseline.nvlinks_down)
    return replace(
        baseline,
        pcie_width=max(baseline.pcie_width or 0, sample.pcie_width or 0) or None,
        nvlinks_down=down,
        has_nvswitch=baseline.has_nvswitch or sample.has_nvswitch,
    )


def _fault(reason: str, cause: str, recovery: Recovery) -> Fault:
    return Fault(reason, f"{cause} {_NEXT_STEP[recovery]}", recovery)


def _memory(sample: HealthSample) -> Iterator[Fault]:
    if sample.remap_failed:
        yield _fault("RowRemapFailed", "A bad memory row could not be remapped.", "service")
    if count := sample.uncorrectable_ecc:
        errors = "an uncorrectable error" if count == 1 else f"{count} uncorrectable errors"
        yield _fault("UncorrectableEcc", f"The GPU's memory has had {errors}.", "reset")
    if sample.remap_pending:
        yield _fault("RowRemapPending", "A bad memory row awaits remapping.", "reset")


def _reset(sample: HealthSample) -> Fault | None:
    """Reports the driver's request for a reset, which is the only trace of a missed Xid."""
    message = f"The driver asks for a reset. {_NEXT_STEP['reset']}"
    return Fault(RESET_NEEDED, message, "retest") if sample.reset_needed else None


def _fabric(sample: HealthSample) -> Fault | None:
    if sample.fabric == "starting":
        message = "The NVLink fabric is starting. If this lasts, check nvidia-fabricmanager."
        return Fault("FabricStarting", message, "retest", transient=True)
    if sample.fabric == "failed":
        cause = "The GPU could not join the NVLink fabric; nvidia-fabricmanager's log says why."
        return _fault("FabricFailed", cause, "reset")
    return None


def _nvlinks(sample: HealthSample, baseline: HealthSample) -> Fault | None:
    # A link between two cards also drops when the other card fails, which is no fault of this
    # one. If the link itself breaks, the driver raises Xid 74.
    if not baseline.has_nvswitch or baseline.nvlinks_down is None:
        return None
    lost = [str(link) for link in sample.nvlinks_down or () if link not in baseline.nvlinks_down]
    if not lost:
        return None
    links = "NVLinks" if len(lost) > 1 else "NVLink"
    return _fault("NvLinkDown", f"The GPU's {links} {', '.join(lost)} went down.", "reset")


def _pcie(sample: HealthSample, baseline: HealthSample) -> Fault | None:
    now, before = sample.pcie_width, baseline.pcie_width
    if not (now and before) or now >= before or sample.low_power:
        return None
    return Fault(
        "PcieLinkNarrowed",
        f"The GPU's PCIe link narrowed from x{before} to x{now}. Reboot the node; if it happens "
        "again, "
        "have the card reseated.",
        "reset",
    )


def _slowdown(sample: HealthSample) -> Fault | None:
    if sample.slowdown == "thermal":
        message = "The GPU is so hot that it runs at half speed or less. Check the cooling."
        return Fault("ThermalSlowdown", message, "retest")
    if sample.slowdown == "power-brake":
        message = "The machine's power brake is slowing the GPU. Check the power supplies."
        return Fault("PowerBrake", message, "retest")
    return None
