"""What a card's signals mean: which of them are faults, and what it takes to recover."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.model.xids import CATALOGUE, SETTLED_BY_A_TEST, Kind

Recovery = Literal["retest", "reset", "service"]

RESET_NEEDED = "ResetNeeded"

_NEXT_STEP: dict[Recovery, str] = {
    "retest": "It is tested again once idle; if it stays out, reset it or reboot the node.",
    "reset": "Reset the GPU once it is idle, or reboot the node.",
    "service": "Have the GPU serviced, and give the vendor the output of nvidia-bug-report.sh.",
}


class Xid(Struct, frozen=True):
    code: int
    name: str
    kind: Kind


class Fault(Struct, frozen=True):
    """`message` gives the cause and the next step."""

    reason: str
    message: str
    recovery: Recovery
    # A wait that should end with no one's help.
    transient: bool = False


class Event(Struct, frozen=True):
    """Something that the driver reported unasked.

    Without an `xid`, only the vitals can tell what happened: a double-bit ECC error is one such.
    `address` is empty if the driver did not say which card it means. The instance IDs are None
    unless the event is confined to a part of a MIG card.
    """

    address: str
    xid: int | None = None
    gpu_instance: int | None = None
    compute_instance: int | None = None


class HealthSample(Struct, frozen=True, kw_only=True):
    """A card's state at one moment. What it cannot give is None."""

    # Since the driver was loaded or the card was reset.
    uncorrectable_ecc: int | None = None
    # Of a memory row or, before Ampere, the retirement of a page.
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    pcie_width: int | None = None
    # In a low power state, where a card may narrow its own link.
    resting: bool = False
    nvlinks_down: tuple[int, ...] | None = None
    # Whether its NVLinks lead to switches, and not straight to other cards.
    switched: bool = False
    fabric: Literal["starting", "ready", "failed"] | None = None
    slowdown: Literal["none", "thermal", "power-brake"] | None = None
    # Whether the driver asks for a reset or a reboot. Drivers before 570 cannot say.
    reset_needed: bool | None = None


def classify(xid: int) -> Xid:
    """A code that the catalogue lacks is taken seriously until a test clears the card."""
    name, kind = CATALOGUE.get(xid, ("unknown error", "reset"))
    return Xid(xid, name, kind)


def xid_fault(code: int) -> Fault | None:
    xid = classify(code)
    if xid.kind == "application" or xid.kind == "harmless":
        return None
    recovery: Recovery = xid.kind
    if code in SETTLED_BY_A_TEST or code not in CATALOGUE:
        recovery = "retest"
    return _fault(f"Xid{code}", f"The driver reported Xid {code}: {xid.name}.", recovery)


def faults(vitals: HealthSample, first: HealthSample) -> list[Fault]:
    """What is wrong now, gravest first. Links are judged against what `first` had."""
    found = (
        *_memory(vitals),
        _fabric(vitals) or _nvlinks(vitals, first),
        _pcie(vitals, first),
        _slowdown(vitals),
        _reset(vitals),
    )
    return sorted((fault for fault in found if fault), key=lambda fault: fault.transient)


def best(first: HealthSample, vitals: HealthSample) -> HealthSample:
    """`first`, with the links that have come up since: the next `first` to judge by."""
    down = first.nvlinks_down if vitals.nvlinks_down is None else vitals.nvlinks_down
    if down and first.nvlinks_down is not None:
        down = tuple(link for link in down if link in first.nvlinks_down)
    return replace(
        first,
        pcie_width=max(first.pcie_width or 0, vitals.pcie_width or 0) or None,
        nvlinks_down=down,
        switched=first.switched or vitals.switched,
    )


def _fault(reason: str, cause: str, recovery: Recovery) -> Fault:
    return Fault(reason, f"{cause} {_NEXT_STEP[recovery]}", recovery)


def _memory(vitals: HealthSample) -> Iterator[Fault]:
    if vitals.remap_failed:
        yield _fault("RowRemapFailed", "A bad row of its memory could not be replaced.", "service")
    if count := vitals.uncorrectable_ecc:
        errors = "an uncorrectable error" if count == 1 else f"{count} uncorrectable errors"
        yield _fault("UncorrectableEcc", f"Its memory has had {errors}.", "reset")
    if vitals.remap_pending:
        yield _fault("RowRemapPending", "A bad part of its memory awaits replacement.", "reset")


def _reset(vitals: HealthSample) -> Fault | None:
    """All that is left of an Xid that came while nobody was listening."""
    message = f"The driver asks for a reset. {_NEXT_STEP['reset']}"
    return Fault(RESET_NEEDED, message, "retest") if vitals.reset_needed else None


def _fabric(vitals: HealthSample) -> Fault | None:
    if vitals.fabric == "starting":
        message = "The NVLink fabric is starting. If this lasts, check nvidia-fabricmanager."
        return Fault("FabricStarting", message, "retest", transient=True)
    if vitals.fabric == "failed":
        cause = "It could not join the NVLink fabric; nvidia-fabricmanager's log says why."
        return _fault("FabricFailed", cause, "reset")
    return None


def _nvlinks(vitals: HealthSample, first: HealthSample) -> Fault | None:
    # A link between two cards also drops when the other card fails, which is no fault of this
    # one. If the link itself breaks, the driver raises Xid 74.
    if not first.switched or first.nvlinks_down is None:
        return None
    lost = [str(link) for link in vitals.nvlinks_down or () if link not in first.nvlinks_down]
    if not lost:
        return None
    links = "NVLinks" if len(lost) > 1 else "NVLink"
    return _fault("NvLinkDown", f"Its {links} {', '.join(lost)} went down.", "reset")


def _pcie(vitals: HealthSample, first: HealthSample) -> Fault | None:
    now, before = vitals.pcie_width, first.pcie_width
    if not (now and before) or now >= before or vitals.resting:
        return None
    return Fault(
        "PcieLinkNarrowed",
        f"Its PCIe link narrowed from x{before} to x{now}. Reboot the node; if it happens again, "
        "have the card reseated.",
        "reset",
    )


def _slowdown(vitals: HealthSample) -> Fault | None:
    if vitals.slowdown == "thermal":
        message = "It is so hot that it has cut its clocks by half or more. Check the cooling."
        return Fault("ThermalSlowdown", message, "retest")
    if vitals.slowdown == "power-brake":
        message = "The machine has applied its power brake. Check the power supplies."
        return Fault("PowerBrake", message, "retest")
    return None
