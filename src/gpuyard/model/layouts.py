"""From a layout's name to what is wanted of each card."""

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
_BALANCE = {7: {1: 2, 2: 1, 3: 1}, 4: {1: 2, 2: 1}}
_ALL_OF_ONE = re.compile(r"all-[0-9]+g\.[0-9]+gb([.-][a-z.]+)?")


class LayoutError(GpuyardError):
    """A layout that is unknown, or that a card cannot hold."""


def resolve(
    name: str, layouts: Mapping[str, Sequence[LayoutEntry]], cards: Sequence[Card]
) -> dict[str, MigConfig]:
    """What the layout wants of each card that it speaks of, by PCI address.

    One of `layouts` hides a built-in one of the same name. A card that tells no profiles while MIG
    is off cannot be checked or given its counts yet: resolve again once it is on.
    """
    gpus = {card.pci: card.gpu for card in cards if card.gpu}
    if name in layouts:
        found = {pci: _from_entries(name, layouts[name], pci, gpu) for pci, gpu in gpus.items()}
    else:
        found = {pci: _built_in(name, gpu) for pci, gpu in gpus.items()}
        # With no card described, as before the driver is up, only the name's form can be judged.
        if not (any(found.values()) or name in (_DISABLED, _ENABLED) or (_cuts(name) and not gpus)):
            raise _unknown(name, layouts, gpus.values())
    return {pci.address: checked(gpus[pci], wanted) for pci, wanted in found.items() if wanted}


def built_ins(gpu: Gpu) -> dict[str, MigConfig]:
    """The layouts that follow from a card's profiles."""
    if not gpu.mig_capable:
        return {}
    counts: dict[str, dict[str, int]] = {_ENABLED: {}}
    if balanced := _balanced(gpu.profiles):
        counts[_BALANCED] = balanced
    for profile in gpu.profiles:
        # A label's value cannot hold a plus.
        counts[f"all-{profile.name.replace('+', '.')}"] = {profile.name: profile.max_count}
    cut = {name: MigConfig(mig=True, slices=slices) for name, slices in counts.items()}
    return {_DISABLED: MigConfig(mig=False)} | cut


def entries_of(cards: Sequence[Card]) -> list[LayoutEntry]:
    """How the cards are cut now, as a layout with one entry for those that are cut alike."""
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
    """`wanted` in the card's own names and with no zeros, or LayoutError if it cannot be had."""
    counts = dict(counts_of(gpu, wanted))
    return MigConfig(mig=wanted.mig, slices={slice_name(*shape): n for shape, n in counts.items()})


def counts_of(gpu: Gpu, wanted: MigConfig) -> geometry.Counts:
    """The wanted slices by shape, or LayoutError if the card cannot hold them."""
    if wanted.mig and not gpu.mig_capable:
        raise LayoutError(f"{_title(gpu)} cannot do MIG.", "Leave it out of the layout.")
    if wanted.mig and gpu.mig_enabled and not gpu.profiles:
        raise LayoutError(f"{_title(gpu)} does not tell its MIG profiles.", "Run this as root.")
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
            f"{_title(gpu)} cannot hold {_written(counts)}: {_obstacle(gpu.profiles, counts)}.",
            f"The nearest that it can hold: {' or '.join(_nearest(gpu.profiles, counts))}.",
        )
    return counts


def _title(gpu: Gpu) -> str:
    return f"GPU {gpu.index} ({gpu.name})"


def _cuts(name: str) -> bool:
    return name == _BALANCED or bool(_ALL_OF_ONE.fullmatch(name))


def _built_in(name: str, gpu: Gpu) -> MigConfig | None:
    if gpu.mig_capable and not gpu.profiles and _cuts(name):
        return MigConfig(mig=True)
    return built_ins(gpu).get(name)


def _balanced(profiles: Sequence[Profile]) -> dict[str, int]:
    plain = sorted((p for p in profiles if p.name.endswith("gb")), key=lambda p: p.max_count)
    most = {profile.compute_slices: profile.name for profile in plain}
    recipe = _BALANCE.get(max(most, default=0), {})
    return {most[size]: n for size, n in recipe.items()} if recipe.keys() <= most.keys() else {}


def _unknown(name: str, layouts: Iterable[str], gpus: Iterable[Gpu]) -> LayoutError:
    gpus = list(gpus)
    if _cuts(name) and not any(gpu.mig_capable for gpu in gpus):
        return LayoutError(
            f"No GPU here can do MIG, which {name[:100]!r} needs.", f"Use {_DISABLED}."
        )
    derived = (each for gpu in gpus for each in built_ins(gpu))
    known = list(dict.fromkeys([*layouts, _DISABLED, *derived]))
    near = closest(name, known, limit=3)
    cause = "No GPU here can have the layout" if _cuts(name) else "There is no layout"
    choices = f"The nearest: {', '.join(near)}." if near else f"Choose from {', '.join(known)}."
    return LayoutError(f"{cause} {name[:100]!r}.", choices)


def _from_entries(
    name: str, entries: Sequence[LayoutEntry], pci: PciDevice, gpu: Gpu
) -> MigConfig | None:
    wanted = None
    for entry in entries:
        listed = entry.devices != "all" and gpu.index in entry.devices
        if not (_passes(name, entry, pci) and (listed or entry.devices == "all")):
            continue
        if gpu.mig_capable or (listed and entry.mig_enabled):
            wanted = MigConfig(mig=entry.mig_enabled, slices=entry.mig_devices or {})
        else:
            wanted = None
    return wanted


def _passes(name: str, entry: LayoutEntry, pci: PciDevice) -> bool:
    """Whether the entry's device filter, if it has one, lets the card through."""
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
    # A name from another model, such as 3g.40gb on a card of 40 GB, means the same compute.
    alike = [each for each in known if each.partition(".")[0] == name.partition(".")[0]]
    near = closest(name, alike or known)
    guess = f"The nearest is {near[0]}. " if near else ""
    raise LayoutError(
        f"{_title(gpu)} has no MIG profile {name[:100]!r}.",
        f"{guess}It has {', '.join(known)}." if known else "Write it like 1g.10gb.",
    )


def _written(counts: Iterable[tuple[Shape, int]]) -> str:
    return ",".join(f"{slice_name(*shape)}={count}" for shape, count in sorted(counts) if count)


def _obstacle(profiles: Sequence[Profile], counts: geometry.Counts) -> str:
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
    """What is left when each shape in turn is the first to give way, the fullest first."""
    largest_first = sorted(counts, key=lambda pair: -pair[0].compute_slices)
    found = {}
    for yielding in counts:
        kept: Counter[Shape] = Counter()
        for shape, count in sorted(largest_first, key=lambda pair: pair == yielding):
            while kept[shape] < count:
                more = kept + Counter([shape])
                if not geometry.arrangements(profiles, tuple(sorted(more.items()))):
                    break
                kept = more
        found[_written(kept.items())] = kept.total()
    return sorted(found, key=lambda text: -found[text])[:3]
