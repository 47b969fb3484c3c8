"""What can go wrong with a card, and what puts it right."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpuyard.errors import UsageError

from . import models

if TYPE_CHECKING:
    from .schema import Card, State

KINDS = ("xid", "lost", "ecc", "hang", "clear")

_DOUBLE_BIT_EVENT, _XID_EVENT = 0x2, 0x8
_DOUBLE_BIT_XID, _OFF_THE_BUS_XID = 48, 79
_EVENTS_KEPT = 256


def inject(state: State, gpu: int, kind: str, code: int | None) -> None:
    card = state["cards"][gpu]
    if kind not in KINDS:
        raise UsageError(f"There is no fault called {kind!r}.", f"Use {', '.join(KINDS)}.")
    if kind == "xid":
        if code is None or not 1 <= code <= 999:
            raise UsageError("An Xid needs a code from 1 to 999.", "Try 79 or 48.")
        _report(state, gpu, _XID_EVENT, code)
    elif code is not None:
        raise UsageError(f"The fault {kind} takes no code.", "Only xid does.")
    elif kind == "lost":
        card["lost"] = True
        _report(state, gpu, _XID_EVENT, _OFF_THE_BUS_XID)
    elif kind == "ecc":
        if not models.has_ecc(card["model"]):
            raise UsageError(f"The {card['model']} has no ECC memory.", "Use another fault.")
        card["volatile_ecc"] += 1
        card["aggregate_ecc"] += 1
        _report(state, gpu, _DOUBLE_BIT_EVENT, 0)
        _report(state, gpu, _XID_EVENT, _DOUBLE_BIT_XID)
    elif kind == "hang":
        card["hung"] = True
    else:
        clear(card)


def clear(card: Card) -> None:
    card["lost"] = card["hung"] = card["miscomputes"] = False
    card["volatile_ecc"] = 0


def _report(state: State, gpu: int, kind: int, data: int) -> None:
    events = state["events"]
    serial = events[-1]["serial"] + 1 if events else 1
    events.append({"serial": serial, "gpu": gpu, "type": kind, "data": data})
    del events[:-_EVENTS_KEPT]
