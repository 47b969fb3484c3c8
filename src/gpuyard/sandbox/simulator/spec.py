"""Parses the GPUS argument: `MODEL:COUNT` joined by `+`, or `host`, or `none`."""

import re
from dataclasses import dataclass

from gpuyard.errors import UsageError
from gpuyard.runtime.suggestions import closest

from . import models

MAX_CARDS = 16
_MAX_LENGTH = 400
_GRAMMAR = "Write MODEL:COUNT, as in h100-80gb:8 or t4:1+l4:2, or host, or none."


@dataclass(frozen=True)
class Gpus:
    """A node's GPUs: simulated cards, the host's real GPUs, or neither."""

    cards: tuple[str, ...] = ()  # a model's name for each card, in PCI order
    host: bool = False


def parse_gpus(text: str) -> Gpus:
    if len(text) > _MAX_LENGTH:
        raise UsageError(f"The list of GPUs is longer than {_MAX_LENGTH} characters.", _GRAMMAR)
    parts = [part.strip() for part in text.lower().split("+")]
    if parts in (["host"], ["none"]):
        return Gpus(host=parts == ["host"])
    cards = tuple(card for part in parts for card in _parse_part(part, text))
    check_cards(cards)
    return Gpus(cards)


def check_cards(cards: tuple[str, ...]) -> None:
    if len(cards) > MAX_CARDS:
        raise UsageError(
            f"A simulated machine holds at most {MAX_CARDS} GPUs, not {len(cards)}.",
            "Spread them over several nodes.",
        )
    for name in cards:
        _check_model(name)


def _parse_part(part: str, text: str) -> list[str]:
    name, _, count = (piece.strip() for piece in part.partition(":"))
    if not name:
        raise UsageError(f"A GPU model is missing in {text!r}.", _GRAMMAR)
    if name in ("host", "none"):
        raise UsageError(f"{name!r} takes no count and no other GPUs, as in {text!r}.", _GRAMMAR)
    _check_model(name)
    if not re.fullmatch("[0-9]+", count) or not 1 <= int(count) <= MAX_CARDS:
        raise UsageError(
            f"{part!r} needs a count from 1 to {MAX_CARDS}.", f"For one card, write {name}:1."
        )
    return [name] * int(count)


def _check_model(name: str) -> None:
    if name in models.NAMES:
        return
    near = [known for known in models.NAMES if name in known]
    near = near or closest(name, [*models.NAMES, "host", "none"], limit=2)
    guess = f"Did you mean {' or '.join(near)}? " if near else ""
    raise UsageError(
        f"There is no simulated GPU model {name!r}.",
        f"{guess}The models are {', '.join(models.NAMES)}.",
    )
