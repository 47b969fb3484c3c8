"""What a MIG layout would do to some cards."""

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

# A layout's name, and the layouts that there are besides the built-in ones.
Layout = tuple[str, Mapping[str, Sequence[LayoutEntry]]]


class MigState(Struct, frozen=True):
    mig: bool
    instances: tuple[Instance, ...]


class Outlook(Struct, frozen=True, kw_only=True, rename="camel"):
    """What a layout does to one GPU. `blocked_by` holds process IDs by device UUID."""

    index: int
    uuid: str
    product: str
    profiles: tuple[Profile, ...]
    before: MigState
    after: MigState
    steps: list[str]
    blocked_by: dict[str, list[int]]


def plan(gpus: str, layout: str, *, file: Path | str | None = None) -> list[Outlook]:
    """How new cards, such as `h100-80gb:8`, would be cut. Raises GpuyardError if they cannot be.

    `layout` is counts such as `1g.10gb=2,3g.40gb=1`, or a built-in layout such as `all-balanced`.
    With a `file`, it is the name of a layout in that mig-parted config.
    """
    cards = new_cards(gpus)
    wanted = resolve(*(layout_in(file, layout) if file else layout_of(layout)), cards)
    if not file:
        check_mig_capable(layout, wanted, cards)
    return [outlook(c.gpu, wanted.get(c.pci.address), {})[0] for c in cards if c.gpu]


def new_cards(gpus: str) -> tuple[Card, ...]:
    if not (models := parse_gpus(gpus).cards):
        raise UsageError(f"{gpus!r} gives no GPUs to plan for.", "Write it like h100-80gb:8.")
    return tuple(catalog.card(model, index) for index, model in enumerate(models))


def layout_of(text: str) -> Layout:
    inline = "=" in text or not text[:1].isalpha()
    return text, {text: [_counts(text)]} if inline else {}


def _counts(text: str) -> LayoutEntry:
    counts: Counter[str] = Counter()
    for item in text.split(","):
        if not (match := re.fullmatch(r"([^=\s]+)\s*=\s*([0-9]{1,6})", item.strip())):
            raise UsageError(
                f"{item.strip()[:100]!r} in the layout is no PROFILE=COUNT.",
                "Write it like 1g.10gb=2,3g.40gb=1, or name a layout such as all-balanced.",
            )
        counts[match[1]] += int(match[2])
    return LayoutEntry(devices="all", mig_enabled=True, mig_devices=dict(counts))


def layout_in(file: Path | str, name: str | None) -> Layout:
    """With no `name`, the file's only layout."""
    layouts = mig_parted.read(file)
    if name in layouts or (not name and len(layouts) == 1):
        return name or next(iter(layouts)), layouts
    known = closest(name or "", layouts, limit=5) or list(layouts)[:20]
    cause = f"has no layout {name[:100]!r}" if name else f"has {len(layouts)} layouts"
    source = "The config" if file == "-" else file
    raise LayoutError(f"{source} {cause}.", f"Choose one with -c, such as {', '.join(known)}.")


def check_mig_capable(layout: str, wanted: Mapping[str, MigConfig], cards: Sequence[Card]) -> None:
    if layout != "all-disabled" and not wanted:
        names = ", ".join(dict.fromkeys(card.gpu.name for card in cards if card.gpu))
        raise LayoutError(f"No GPU here can do MIG: {names}.", "It needs an A30, an A100 or later.")


def outlook(
    gpu: Gpu, wanted: MigConfig | None, users: Mapping[str, list[int]]
) -> tuple[Outlook, Gpu]:
    """What would be done to a GPU, and the GPU afterwards."""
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
