"""`sdk.plan`: the effect of a MIG layout on GPUs. `gpuyard mig` shares the helpers."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from gpuyard.api.mig import Instance, MigConfig, Profile
from gpuyard.api.policy import LayoutEntry
from gpuyard.errors import UsageError
from gpuyard.model import catalog
from gpuyard.model.hardware import Card, Gpu
from gpuyard.model.layouts import LayoutError, resolve
from gpuyard.nvidia import mig_parted
from gpuyard.planner.mig import changes
from gpuyard.runtime.suggestions import closest
from gpuyard.sandbox.simulator.spec import parse_gpus

# The chosen layout's name, and the custom layouts that exist besides the built-in ones.
Layout = tuple[str, Mapping[str, Sequence[LayoutEntry]]]


class MigState(Struct, frozen=True):
    """Whether a GPU has MIG enabled, and its GPU instances."""

    mig: bool
    instances: tuple[Instance, ...]


class Outlook(Struct, frozen=True, kw_only=True, rename="camel"):
    """The effect of a layout on one GPU: its MIG state before and after, and the steps between.

    `blocked_by` has the IDs of the processes that prevent the change, by device UUID.
    """

    index: int
    uuid: str
    product: str
    profiles: tuple[Profile, ...]
    before: MigState
    after: MigState
    steps: list[str]
    blocked_by: dict[str, list[int]]


def plan(gpus: str, layout: str, *, file: Path | str | None = None) -> list[Outlook]:
    """Returns how a layout would partition new GPUs, such as `h100-80gb:8`.

    `layout` is counts such as `1g.10gb=2,3g.40gb=1`, or a built-in layout such as `all-balanced`.
    With a `file`, it is the name of a layout in that mig-parted config. Raises GpuyardError if the
    layout does not fit.
    """
    cards = new_cards(gpus)
    wanted = resolve(*(layout_in(file, layout) if file else layout_of(layout)), cards)
    if not file:
        check_mig_capable(layout, wanted, cards)
    return [outlook(c.gpu, wanted.get(c.pci.address), {})[0] for c in cards if c.gpu]


def new_cards(gpus: str) -> tuple[Card, ...]:
    """Returns unpartitioned GPUs from the catalog, for text such as `h100-80gb:8`."""
    if not (models := parse_gpus(gpus).cards):
        raise UsageError(f"{gpus!r} gives no GPUs to plan for.", "Write it like h100-80gb:8.")
    return tuple(catalog.card(model, index) for index, model in enumerate(models))


def layout_of(text: str) -> Layout:
    """Parses counts such as `1g.10gb=2`, or the name of a built-in layout."""
    inline = "=" in text or not text[:1].isalpha()
    return text, {text: [_counts(text)]} if inline else {}


def _counts(text: str) -> LayoutEntry:
    counts: Counter[str] = Counter()
    for item in text.split(","):
        if not (match := re.fullmatch(r"([^=\s]+)\s*=\s*([0-9]{1,6})", item.strip())):
            raise UsageError(
                f"{item.strip()[:100]!r} in the layout is not PROFILE=COUNT.",
                "Write it like 1g.10gb=2,3g.40gb=1, or name a layout such as all-balanced.",
            )
        counts[match[1]] += int(match[2])
    return LayoutEntry(devices="all", mig_enabled=True, mig_devices=dict(counts))


def layout_in(file: Path | str, name: str | None) -> Layout:
    """Returns the named layout of a mig-parted config or, with no `name`, its only layout."""
    layouts = mig_parted.read(file)
    if name in layouts or (not name and len(layouts) == 1):
        return name or next(iter(layouts)), layouts
    known = closest(name or "", layouts, limit=5) or list(layouts)[:20]
    cause = f"has no layout {name[:100]!r}" if name else f"has {len(layouts)} layouts"
    source = "The config" if file == "-" else file
    raise LayoutError(f"{source} {cause}.", f"Choose one with -c, such as {', '.join(known)}.")


def check_mig_capable(layout: str, wanted: Mapping[str, MigConfig], cards: Sequence[Card]) -> None:
    """Raises LayoutError if the layout needs MIG and none of the GPUs supports it."""
    if layout != "all-disabled" and not wanted:
        names = ", ".join(dict.fromkeys(card.gpu.name for card in cards if card.gpu))
        raise LayoutError(f"No GPU here can do MIG: {names}.", "It needs an A30, an A100 or later.")


def outlook(
    gpu: Gpu, wanted: MigConfig | None, users: Mapping[str, list[int]]
) -> tuple[Outlook, Gpu]:
    """Returns the Outlook for one GPU, and the GPU as it would be afterwards."""
    planned = changes.plan(gpu, wanted, users.keys()) if wanted else None
    after = changes.after(gpu, planned) if planned else gpu
    blocked_by = sorted(planned.blocked_by) if planned else []
    return Outlook(
        index=gpu.index,
        uuid=gpu.uuid,
        product=gpu.name,
        profiles=gpu.profiles,
        before=MigState(gpu.mig_enabled, gpu.instances),
        after=MigState(after.mig_enabled, after.instances),
        steps=[str(step) for step in planned.steps] if planned else [],
        blocked_by={uuid: users.get(uuid) or users[gpu.uuid] for uuid in blocked_by},
    ), after
