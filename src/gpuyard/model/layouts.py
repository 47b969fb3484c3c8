"""Resolves the name of a MIG layout to the desired MIG configuration of each GPU.

A layout is either built in, such as `all-1g.10gb`, or a list of entries in mig-parted's format.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from gpuyard.api.mig import MigConfig, Profile
from gpuyard.api.policy import LayoutEntry
from gpuyard.errors import GpuyardError
from gpuyard.model import geometry
from gpuyard.model.hardware import Card, Gpu, PciDevice
from gpuyard.model.profiles import Shape, parse, slice_counts, slice_name
from gpuyard.runtime.suggestions import closest

_DISABLED, _ENABLED, _BALANCED = "all-disabled", "all-enabled", "all-balanced"
# How many instances of each size all-balanced has, by the card's compute slices.
_BALANCED_COUNTS = {7: {1: 2, 2: 1, 3: 1}, 4: {1: 2, 2: 1}}
_ALL_PROFILE = re.compile(r"all-[0-9]+g\.[0-9]+gb([.-][a-z.]+)?")


class LayoutError(GpuyardError):
    """A MIG layout is unknown, or does not fit on a GPU."""


def resolve(
    name: str, layouts: Mapping[str, Sequence[LayoutEntry]], cards: Sequence[Card]
) -> dict[str, MigConfig]:
    """Returns the desired MIG configuration of each GPU that a layout covers, by PCI address.

    A layout in `layouts` overrides a built-in layout of the same name. Some GPUs report no profiles
    while MIG is off. Their MIG devices cannot be checked or counted yet, so resolve the layout
    again once MIG is on.
    """
    gpus = {card.pci: card.gpu for card in cards if card.gpu}
    if name in layouts:
        found = {pci: _from_entries(name, layouts[name], pci, gpu) for pci, gpu in gpus.items()}
    else:
        found = {pci: _built_in(name, gpu) for pci, gpu in gpus.items()}
        # Before the driver has described any GPU, only the form of the name can be checked.
        if not (
            any(found.values())
            or name in (_DISABLED, _ENABLED)
            or (_creates_devices(name) and not gpus)
        ):
            raise _unknown(name, layouts, gpus.values())
    return {pci.address: checked(gpus[pci], wanted) for pci, wanted in found.items() if wanted}


def built_ins(gpu: Gpu) -> dict[str, MigConfig]:
    """Returns the built-in layouts that a GPU's profiles allow, by name."""
    if not gpu.mig_capable:
        return {}
    counts: dict[str, dict[str, int]] = {_ENABLED: {}}
    if balanced := _balanced(gpu.profiles):
        counts[_BALANCED] = balanced
    for profile in gpu.profiles:
        # A label's value cannot hold a plus.
        counts[f"all-{profile.name.replace('+', '.')}"] = {profile.name: profile.max_count}
    enabled_layouts = {name: MigConfig(mig=True, slices=slices) for name, slices in counts.items()}
    return {_DISABLED: MigConfig(mig=False)} | enabled_layouts


def entries_of(cards: Sequence[Card]) -> list[LayoutEntry]:
    """Returns the cards' current partitions as a layout. Identical cards share an entry."""
    ids = {c.gpu.index: f"0x{c.pci.device:04X}{c.pci.vendor:04X}" for c in cards if c.gpu}
    alike = defaultdict(list)
    for gpu in sorted((card.gpu for card in cards if card.gpu), key=lambda gpu: gpu.index):
        alike[gpu.mig_enabled, tuple(sorted(slice_counts(gpu).items()))].append(gpu.index)
    filtered = len(alike) > 1 and len(set(ids.values())) > 1
    entries = []
    for (enabled, counts), indices in alike.items():
        models = sorted({ids[index] for index in indices})
        every = all(index in indices for index in ids if ids[index] in models)
        entries.append(
            LayoutEntry(
                devices="all" if every else tuple(indices),
                mig_enabled=enabled,
                mig_devices=dict(counts),
                device_filter=() if not filtered else tuple(models) if models[1:] else models[0],
            )
        )
    return entries


def checked(gpu: Gpu, wanted: MigConfig) -> MigConfig:
    """Returns `wanted` with the GPU's own profile names and no zero counts.

    Raises LayoutError if the configuration does not fit on the GPU.
    """
    counts = dict(counts_of(gpu, wanted))
    return MigConfig(mig=wanted.mig, slices={slice_name(*shape): n for shape, n in counts.items()})


def counts_of(gpu: Gpu, wanted: MigConfig) -> geometry.Counts:
    """Returns the wanted MIG devices by shape. Raises LayoutError if they do not fit on the GPU."""
    if wanted.mig and not gpu.mig_capable:
        raise LayoutError(f"{_title(gpu)} cannot do MIG.", "Leave it out of the layout.")
    if wanted.mig and gpu.mig_enabled and not gpu.profiles:
        raise LayoutError(f"{_title(gpu)} does not report its MIG profiles.", "Run this as root.")
    total: Counter[Shape] = Counter()
    for name, count in wanted.slices.items():
        if count > 0:
            total[_shape(gpu, name)] += count
    if total and not wanted.mig:
        raise LayoutError(
            f"{_title(gpu)} is to have MIG off, and slices too.", "Turn MIG on, or drop the slices."
        )
    counts = tuple(sorted(total.items()))
    if geometry.width(gpu.profiles) and not geometry.arrangements(gpu.profiles, counts):
        raise LayoutError(
            f"{_title(gpu)} cannot hold {_format_counts(counts)}: "
            f"{_why_no_fit(gpu.profiles, counts)}.",
            f"The nearest that it can hold: {' or '.join(_nearest(gpu.profiles, counts))}.",
        )
    return counts


def _title(gpu: Gpu) -> str:
    return f"GPU {gpu.index} ({gpu.name})"


def _creates_devices(name: str) -> bool:
    """Whether `name` has the form of a built-in layout that creates MIG devices."""
    return name == _BALANCED or bool(_ALL_PROFILE.fullmatch(name))


def _built_in(name: str, gpu: Gpu) -> MigConfig | None:
    if gpu.mig_capable and not gpu.profiles and _creates_devices(name):
        return MigConfig(mig=True)
    return built_ins(gpu).get(name)


def _balanced(profiles: Sequence[Profile]) -> dict[str, int]:
    plain = sorted((p for p in profiles if p.name.endswith("gb")), key=lambda p: p.max_count)
    most = {profile.compute_slices: profile.name for profile in plain}
    recipe = _BALANCED_COUNTS.get(max(most, default=0), {})
    return {most[size]: n for size, n in recipe.items()} if recipe.keys() <= most.keys() else {}


def _unknown(name: str, layouts: Iterable[str], gpus: Iterable[Gpu]) -> LayoutError:
    gpus = list(gpus)
    if _creates_devices(name) and not any(gpu.mig_capable for gpu in gpus):
        return LayoutError(
            f"No GPU here can do MIG, which {name[:100]!r} needs.", f"Use {_DISABLED}."
        )
    derived = (each for gpu in gpus for each in built_ins(gpu))
    known = list(dict.fromkeys([*layouts, _DISABLED, *derived]))
    near = closest(name, known, limit=3)
    cause = "No GPU here can have the layout" if _creates_devices(name) else "There is no layout"
    choices = f"The nearest: {', '.join(near)}." if near else f"Choose from {', '.join(known)}."
    return LayoutError(f"{cause} {name[:100]!r}.", choices)


def _from_entries(
    name: str, entries: Sequence[LayoutEntry], pci: PciDevice, gpu: Gpu
) -> MigConfig | None:
    wanted = None
    for entry in entries:
        listed = entry.devices != "all" and gpu.index in entry.devices
        if not (_matches_filter(name, entry, pci) and (listed or entry.devices == "all")):
            continue
        if gpu.mig_capable or (listed and entry.mig_enabled):
            wanted = MigConfig(mig=entry.mig_enabled, slices=entry.mig_devices or {})
        else:
            wanted = None
    return wanted


def _matches_filter(name: str, entry: LayoutEntry, pci: PciDevice) -> bool:
    """Whether the card matches the entry's `device-filter`. No filter matches every card."""
    filters = entry.device_filter
    texts = [text for text in ([filters] if isinstance(filters, str) else filters) if text]
    own = [pci.device << 16 | pci.vendor, pci.subsystem_device << 16 | pci.subsystem_vendor]
    try:
        ids = [[int(part, 0) for part in text.split(":", 1)] for text in texts]
    except ValueError:
        raise LayoutError(
            f"The layout {name!r} has a device-filter that is no PCI ID: {', '.join(texts)[:100]}.",
            "Write the device and then the vendor, as in 0x233010DE.",
        ) from None
    return not ids or any(each == own[: len(each)] for each in ids)


def _shape(gpu: Gpu, name: str) -> Shape:
    shape = parse(name)
    if shape and not gpu.profiles:
        return shape
    for profile in gpu.profiles:
        if shape and shape.profile == profile.name:
            total = profile.compute_slices
            parts = [part for part in range(1, total + 1) if geometry.part_starts(total, part)]
            if shape.compute_slices in parts:
                return shape
            raise LayoutError(
                f"{_title(gpu)} cannot split {profile.name} into {name}.",
                f"It gives {', '.join(slice_name(profile.name, part) for part in parts)}.",
            )
    known = sorted(profile.name for profile in gpu.profiles)
    # For a profile of another model, such as 3g.40gb on a 40 GB GPU, suggest the profile with the
    # same number of compute slices.
    alike = [each for each in known if each.partition(".")[0] == name.partition(".")[0]]
    near = closest(name, alike or known)
    guess = f"The nearest is {near[0]}. " if near else ""
    raise LayoutError(
        f"{_title(gpu)} has no MIG profile {name[:100]!r}.",
        f"{guess}It has {', '.join(known)}." if known else "Write it like 1g.10gb.",
    )


def _format_counts(counts: Iterable[tuple[Shape, int]]) -> str:
    return ",".join(f"{slice_name(*shape)}={count}" for shape, count in sorted(counts) if count)


def _why_no_fit(profiles: Sequence[Profile], counts: geometry.Counts) -> str:
    instances = []
    for profile in profiles:
        parts = sum(shape.compute_slices * n for shape, n in counts if shape[0] == profile.name)
        instances += [profile] * min(-(-parts // profile.compute_slices), profile.max_count + 1)
    if short := geometry.shortage(profiles, instances):
        return short
    needed, present = sum(profile.size for profile in instances), geometry.width(profiles)
    if needed > present:
        return f"that takes {needed} memory slices, and it has {present}"
    return "the places where they may lie overlap"


def _nearest(profiles: tuple[Profile, ...], counts: geometry.Counts) -> list[str]:
    """Returns up to three configurations near `counts` that do fit, the fullest first.

    Each keeps as much as possible, with a different shape being the first to be reduced.
    """
    largest_first = sorted(counts, key=lambda pair: -pair[0].compute_slices)
    found = {}
    for reduced in counts:
        kept: Counter[Shape] = Counter()
        for shape, count in sorted(largest_first, key=lambda pair: pair == reduced):
            while kept[shape] < count:
                more = kept + Counter([shape])
                if not geometry.arrangements(profiles, tuple(sorted(more.items()))):
                    break
                kept = more
        found[_format_counts(kept.items())] = kept.total()
    return sorted(found, key=lambda text: -found[text])[:3]
