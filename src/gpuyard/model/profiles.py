"""The names of MIG profiles and slices. Layouts, resources, labels and metrics all use these."""

import math
import re
from collections import Counter
from typing import NamedTuple

from gpuyard.model.hardware import Gpu

# An instance's start when NVML will not tell it, as to a user other than root.
UNPLACED = -1

_NAME = re.compile(
    r"(?:(?P<c>[1-9][0-9]?)c\.)?(?P<profile>(?P<g>[1-9][0-9]?)g\.[0-9]{1,5}gb([+-][a-z0-9.,]{1,30})?)"
)
# By NVML_GPU_INSTANCE_PROFILE_*. Every driver that knows a later one also tells its name.
_SUFFIXES = {7: "+me", 8: "+me"}


class Shape(NamedTuple):
    """What a slice's name says: its instance's profile, and how much of that it takes."""

    profile: str
    compute_slices: int


def parse(name: str) -> Shape | None:
    """None unless `name` is written like `3g.40gb`, `1g.10gb+me` or `1c.3g.40gb`."""
    match = _NAME.fullmatch(name)
    return Shape(match["profile"], int(match["c"] or match["g"])) if match else None


def slice_name(profile: str, compute_slices: int) -> str:
    whole = profile.startswith(f"{compute_slices}g.")
    return profile if whole else f"{compute_slices}c.{profile}"


def derived_name(
    compute_slices: int, memory_mib: int, card_bytes: int, index: int | None = None
) -> str:
    """The name that NVIDIA's tools work out for a profile, for drivers that do not tell it."""
    gigabytes = math.ceil(memory_mib / 1024)
    # Under MIG, the card's own memory may be told to root alone.
    if card_bytes:
        eighths = math.ceil(8 * memory_mib * 2**20 / card_bytes)
        # Halves round up, which `round` would not do: half an H200 is 71gb.
        gigabytes = (eighths * math.ceil(card_bytes / 2**30) + 4) // 8
    return f"{compute_slices}g.{gigabytes}gb{_SUFFIXES.get(index or 0, '')}"


def slice_counts(gpu: Gpu) -> dict[str, int]:
    """The slices that a card has now, as a layout would ask for them."""
    return dict(Counter(each.name for instance in gpu.instances for each in instance.slices))
