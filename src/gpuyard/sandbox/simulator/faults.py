"""Injects hardware faults into a simulated card, and clears them.

To simulate a new polled health signal, add its name to `_SILENT` and a branch to `_degrade`.
Setting `card["symptoms"][NVML_FUNCTION]` replaces that function's answer until the fault is
cleared.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpuyard.errors import UsageError
from gpuyard.model.health import classify

from . import mig, models

if TYPE_CHECKING:
    from .schema import Card, State

# These raise no event: they show only when the card is asked.
_SILENT = (
    "remap-pending",
    "remap-failed",
    "narrow-link",
    "nvlink-down",
    "fabric-failed",
    "overheat",
    "power-brake",
)
KINDS = ("xid", "lost", "ecc", "hang", *_SILENT, "clear")

_DOUBLE_BIT_EVENT, _XID_EVENT = 0x2, 0x8
_DOUBLE_BIT_XID, _OFF_THE_BUS_XID = 48, 79
_SLOWDOWNS = {"overheat": 0x48, "power-brake": 0x88}
_EVENTS_KEPT = 256
_RESET = 1


def inject(state: State, gpu: int, kind: str, code: int | None) -> None:
    """Gives a card one of the faults in `KINDS`. Only `xid` takes a code."""
    card = state["cards"][gpu]
    if kind not in KINDS:
        raise UsageError(f"There is no fault called {kind!r}.", f"Use {', '.join(KINDS)}.")
    if kind == "xid":
        raise_xid(state, gpu, code)
    elif code is not None:
        raise UsageError(f"The fault {kind} takes no code.", "Only xid does.")
    elif kind == "lost":
        card["lost"] = True
        raise_xid(state, gpu, _OFF_THE_BUS_XID)
    elif kind == "ecc":
        _need(card, models.has_ecc(card["model"]), "ECC memory")
        card["volatile_ecc"] += 1
        card["aggregate_ecc"] += 1
        _report(state, gpu, _DOUBLE_BIT_EVENT, 0, [])
        raise_xid(state, gpu, _DOUBLE_BIT_XID)
    elif kind == "hang":
        card["hung"] = True
    elif kind in _SILENT:
        _degrade(card, kind)
    else:
        clear(card)
        card["remap_failed"] = False


def raise_xid(state: State, gpu: int, code: int | None, device: str | None = None) -> None:
    """Sends an Xid event for a card, or for its MIG device with the UUID `device`."""
    if code is None or not 1 <= code <= 999:
        raise UsageError("An Xid needs a code from 1 to 999.", "Try 79 or 48.")
    places = {c["uuid"]: [i["id"], c["id"]] for i, c in mig.devices(state["cards"][gpu])}
    if device and device not in places:
        raise UsageError(f"GPU {gpu} has no MIG device {device}.", "Partition it first.")
    if classify(code).kind == "reset" and not device:
        state["cards"][gpu]["symptoms"]["recovery-action"] = _RESET
    _report(state, gpu, _XID_EVENT, code, places[device] if device else [])


def clear(card: Card) -> None:
    """Clears the faults that a reset or a boot clears. A failed row remapping outlasts both."""
    card["lost"] = card["hung"] = card["miscomputes"] = False
    card["remap_pending"] = card["fabric_failed"] = False
    card["volatile_ecc"] = 0
    card["links_down"] = []
    card["symptoms"] = {}


def _degrade(card: Card, kind: str) -> None:
    remaps_rows = card["capability"] >= models.AMPERE
    if kind == "remap-pending" and remaps_rows:
        card["remap_pending"] = True
    elif kind == "remap-pending":
        _need(card, models.has_ecc(card["model"]), "ECC memory")
        card["symptoms"]["nvmlDeviceGetRetiredPagesPendingStatus"] = 1
    elif kind == "remap-failed":
        _need(card, remaps_rows, "row remapping")
        card["remap_failed"] = True
    elif kind == "narrow-link":
        card["symptoms"]["nvmlDeviceGetCurrPcieLinkWidth"] = 4
    elif kind == "nvlink-down":
        _need(card, card["links"], "NVLinks in this machine")
        card["links_down"] = [0]
    elif kind == "fabric-failed":
        _need(card, card["links"] and card["capability"] >= models.HOPPER, "fabric state here")
        card["fabric_failed"] = True
    else:
        for name in ("Event", "Throttle"):
            card["symptoms"][f"nvmlDeviceGetCurrentClocks{name}Reasons"] = _SLOWDOWNS[kind]


def _need(card: Card, present: object, feature: str) -> None:
    if not present:
        raise UsageError(f"The {card['model']} has no {feature}.", "Use another fault.")


def _report(state: State, gpu: int, kind: int, data: int, instances: list[int]) -> None:
    events = state["events"]
    serial = events[-1]["serial"] + 1 if events else 1
    events.append(
        {"serial": serial, "gpu": gpu, "type": kind, "data": data, "instances": instances}
    )
    del events[:-_EVENTS_KEPT]
