"""Injects hardware faults into a simulated card, and clears them.

Each signal takes the real driver's path. Every Xid is written to the kernel log, most are also sent
as an NVML event, and some change the recovery action.

To simulate a new polled health signal, add its name to `_SILENT` and a branch to `_degrade`.
Setting `card["symptoms"][NVML_FUNCTION]` replaces that function's answer until the fault is
cleared.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpuyard.errors import UsageError
from gpuyard.model.health import classify

from . import kernel_log, mig, models

if TYPE_CHECKING:
    from .schema import Card, State

# These raise no event: they show only when the card is asked.
_SILENT = (
    "remap-failed",
    "narrow-link",
    "nvlink-down",
    "fabric-failed",
    "fabric-degraded",
    "overheat",
    "power-brake",
)
_REPORTED = ("ecc", "contained", "remap-pending", "nvlink-notice", "reboot-needed", "drain-p2p")
KINDS = ("xid", "lost", "hang", *_REPORTED, "sxid", *_SILENT, "clear")

_DOUBLE_BIT_EVENT, _XID_EVENT, _UNAVAILABLE_EVENT, _RECOVERY_EVENT = 0x2, 0x8, 0x4000, 0x8000
_OFF_THE_BUS_XID = 79
# NVML's Xid event is raised for a channel's error. These have no channel, and 79 has one only
# while a process uses the card.
_ONLY_LOGGED = (63, 119, 120, 154)
_MAKE_UNAVAILABLE = (79, 119)
_NVLINK5_XIDS = range(144, 151)
# The open kernel module does not show that these ask for a reset, so the simulator assumes not.
_ASK_FOR_NOTHING = (74, 109, 136, 155, 159)
_SLOWDOWNS = {"overheat": 0x48, "power-brake": 0x88}
_EVENTS_KEPT = 256

_RESET, _REBOOT, _DRAIN_P2P, _DRAIN_AND_RESET = 1, 2, 3, 4
# With their names in the kernel log. Each outranks those before it.
_ACTIONS = {
    0: "None",
    _DRAIN_P2P: "Drain P2P",
    _DRAIN_AND_RESET: "Drain and Reset",
    _RESET: "GPU Reset Required",
    _REBOOT: "Node Reboot Required",
}


def inject(directory: str, state: State, gpu: int, kind: str, code: int | None) -> None:
    """Gives a card one of the faults in `KINDS`. Only `xid` takes a code."""
    card = state["cards"][gpu]
    if kind not in KINDS:
        raise UsageError(f"There is no fault called {kind!r}.", f"Use {', '.join(KINDS)}.")
    if kind == "xid":
        raise_xid(directory, state, gpu, code)
    elif code is not None:
        raise UsageError(f"The fault {kind} takes no code.", "Only xid does.")
    elif kind == "lost":
        card["lost"] = True
        raise_xid(directory, state, gpu, _OFF_THE_BUS_XID)
    elif kind == "hang":
        card["hung"] = True
    elif kind == "sxid":
        _need(card, card["links"] and card["links"][0] in state["switches"], "NVSwitch here")
        prefix = f"nvidia-nvswitch0: SXid (PCI:{card['links'][0]}): 20034,"
        kernel_log.append(directory, f"{prefix} Fatal, Link 30 LTSSM Fault Up")
        kernel_log.append(directory, f"{prefix} Severity 1 Engine instance 30")
    elif kind in _REPORTED:
        _inject_reported(directory, state, gpu, kind)
    elif kind in _SILENT:
        _degrade(card, kind)
    else:
        clear(card)
        card["remap_failed"] = False


def raise_xid(
    directory: str, state: State, gpu: int, code: int | None, device: str | None = None
) -> None:
    """Raises an Xid on a card, or on its MIG device with the UUID `device`."""
    if code is None or not 1 <= code <= 999:
        raise UsageError("An Xid needs a code from 1 to 999.", "Try 79 or 48.")
    places = {c["uuid"]: [i["id"], c["id"]] for i, c in mig.devices(state["cards"][gpu])}
    if device and device not in places:
        raise UsageError(f"GPU {gpu} has no MIG device {device}.", "Partition it first.")
    text = _nvlink_text("Fatal") if code in _NVLINK5_XIDS else classify(code).name
    _report_xid(directory, state, gpu, code, text, places[device] if device else [])
    if classify(code).kind == "reset" and code not in _ASK_FOR_NOTHING and not device:
        _ask_for(directory, state, gpu, _RESET)


def clear(card: Card) -> None:
    """Clears the faults that a reset or a boot clears. A failed row remapping outlasts both."""
    card["lost"] = card["hung"] = card["miscomputes"] = False
    card["remap_pending"] = card["fabric_failed"] = False
    card["volatile_ecc"] = 0
    card["links_down"] = []
    card["symptoms"] = {}


def _inject_reported(directory: str, state: State, gpu: int, kind: str) -> None:
    card = state["cards"][gpu]
    if kind == "reboot-needed":
        for each in range(len(state["cards"])):
            _ask_for(directory, state, each, _REBOOT)
    elif kind == "drain-p2p":
        _ask_for(directory, state, gpu, _DRAIN_P2P)
    elif kind == "nvlink-notice":
        _report_xid(directory, state, gpu, 145, _nvlink_text("Nonfatal"), [])
    elif kind == "remap-pending":
        _need(card, models.has_ecc(card["model"]), "ECC memory")
        if card["capability"] >= models.AMPERE:
            card["remap_pending"] = True
        else:
            card["symptoms"]["nvmlDeviceGetRetiredPagesPendingStatus"] = 1
        raise_xid(directory, state, gpu, 63)
    else:
        _need(card, models.has_ecc(card["model"]), "ECC memory")
        _need(card, kind == "ecc" or models.load(card["model"])["mig"], "error containment")
        card["volatile_ecc"] += 1
        card["aggregate_ecc"] += 1
        _report(state, gpu, _DOUBLE_BIT_EVENT, 0, [])
        for code in (48,) if kind == "ecc" else (48, 63, 94):
            _report_xid(directory, state, gpu, code, classify(code).name, [])
        _ask_for(directory, state, gpu, _RESET if kind == "ecc" else _DRAIN_AND_RESET)


def _degrade(card: Card, kind: str) -> None:
    if kind == "remap-failed":
        _need(card, card["capability"] >= models.AMPERE, "row remapping")
        card["remap_failed"] = True
    elif kind == "narrow-link":
        card["symptoms"]["nvmlDeviceGetCurrPcieLinkWidth"] = 4
    elif kind == "nvlink-down":
        _need(card, card["links"], "NVLinks in this machine")
        card["links_down"] = [0]
    elif kind in ("fabric-failed", "fabric-degraded"):
        _need(card, card["links"] and card["capability"] >= models.HOPPER, "fabric state here")
        card["fabric_failed"] = kind == "fabric-failed"
        card["symptoms"]["fabric-degraded"] = kind == "fabric-degraded"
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


def _report_xid(
    directory: str, state: State, gpu: int, code: int, text: str, instances: list[int]
) -> None:
    card = state["cards"][gpu]
    # As on a card with GSP firmware, the line does not name the MIG instance.
    kernel_log.append(directory, f"NVRM: Xid (PCI:{card['address'][:-2]}): {code}, {text}")
    has_channel = card["processes"] if code == _OFF_THE_BUS_XID else code not in _ONLY_LOGGED
    if has_channel or instances:
        _report(state, gpu, _XID_EVENT, code, instances)
    if code in _MAKE_UNAVAILABLE and not instances:
        _report(state, gpu, _UNAVAILABLE_EVENT, 0, [])


def _ask_for(directory: str, state: State, gpu: int, action: int) -> None:
    """Raises the card's recovery action, unless a stronger one is pending."""
    symptoms, order = state["cards"][gpu]["symptoms"], list(_ACTIONS)
    before = symptoms.get("recovery-action", 0)
    if models.has_recovery_actions(state) and order.index(action) > order.index(before):
        symptoms["recovery-action"] = action
        _report(state, gpu, _RECOVERY_EVENT, action, [])
        change = f"from {before:#x} ({_ACTIONS[before]}) to {action:#x} ({_ACTIONS[action]})"
        _report_xid(directory, state, gpu, 154, f"GPU recovery action changed {change}", [])


def _nvlink_text(severity: str) -> str:
    return f"RLW_CTRL {severity} XC0 i0 Link 00 (0x00000003 0x80000000 0x00000000 0x00000000)"
