"""Partitions a simulated card by profile names, as an administrator would with nvidia-smi."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from gpuyard.errors import GpuyardError, UsageError

from . import mig, models
from .store import Failure

if TYPE_CHECKING:
    from .schema import Card, GpuInstance, Profile


class _Request(NamedTuple):
    name: str
    profile: Profile
    slices: int
    start: int | None


def apply(card: Card, names: Sequence[str]) -> list[str]:
    """Replace the card's instances. Returns the MIG devices' UUIDs in the order of `names`."""
    table = models.load(card["model"])["mig"]
    if table is None:
        raise UsageError(f"The {card['model']} has no MIG.", "Use an A30, an A100 or later.")
    requests = [_parse(name, table["profiles"]) for name in names]
    card["mig"] = card["pending_mig"] = True
    card["instances"] = []
    uuids = {}
    for position, request in sorted(
        enumerate(requests), key=lambda pair: _placement_order(pair[1])
    ):
        try:
            compute = mig.create_compute(card, _instance_for(card, request), request.slices)
        except Failure:
            raise GpuyardError(
                f"{request.name} does not fit on the {card['model']} in {', '.join(names)}.",
                "Ask for fewer or smaller slices.",
            ) from None
        uuids[position] = compute["uuid"]
    return [uuids[position] for position in range(len(requests))]


def _parse(name: str, profiles: list[Profile]) -> _Request:
    match = re.fullmatch(r"(?:([12347])c\.)?(.+?)(?:@([0-7]))?", name)
    for profile in profiles:
        if match and profile["name"] == match[2]:
            start = int(match[3]) if match[3] else None
            return _Request(name, profile, int(match[1] or profile["slices"]), start)
    known = ", ".join(profile["name"] for profile in profiles)
    raise UsageError(f"This card has no MIG profile {name!r}.", f"It has {known}.")


def _placement_order(request: _Request) -> tuple[bool, int, int, int]:
    return (
        request.start is None,
        -request.profile["size"],
        -request.profile["slices"],
        -request.slices,
    )


def _instance_for(card: Card, request: _Request) -> GpuInstance:
    for instance in card["instances"]:
        suits = instance["profile"] == request.profile and request.start in (
            None,
            instance["start"],
        )
        if suits and mig.free_compute_starts(instance, request.slices):
            return instance
    return mig.create_instance(card, request.profile, request.start)
