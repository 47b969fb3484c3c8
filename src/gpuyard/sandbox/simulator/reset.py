"""The driver's rules for resetting one simulated card."""

from __future__ import annotations

from contextlib import closing
from typing import TYPE_CHECKING, Literal

from . import faults, kernel, mig
from .store import Holds, Store

if TYPE_CHECKING:
    from .schema import Card, State

Obstacle = Literal["lost", "not-supported", "in-use"]


def obstacle(store: Store, state: State, card: Card) -> Obstacle | None:
    """Returns why the driver refuses to reset the card now, if it does."""
    if card["lost"]:
        return "lost"
    if not state["resettable"]:
        return "not-supported"
    with closing(Holds(store)) as holds:
        has_clients = card["processes"] or holds.held_by_others(card["uuid"])
    # Persistence mode and nvidia_drm each keep the card open, as a client would.
    held = has_clients or card["persistence"] or kernel.DRM in state["other_modules"]
    return "in-use" if held else None


def apply(card: Card) -> None:
    """Clears the card's faults if a reset helps, destroys its instances, and applies its mode."""
    if card["reset_helps"]:
        faults.clear(card)
    mig.reset(card)
    card["resets"] += 1
