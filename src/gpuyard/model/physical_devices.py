"""The GPUs and slices that a policy offers, each with its resource name and its sharing."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.api.mig import Profile, Slice
from gpuyard.api.names import GPU_RESOURCE
from gpuyard.api.policy import GpuReference, PolicySpec, Sharing, Strategy
from gpuyard.model.hardware import Card, Gpu, Hardware


class PhysicalDevice(Struct, frozen=True):
    """A whole GPU, or one slice of it with the profile of its instance."""

    card: Card
    gpu: Gpu
    slice: Slice | None = None
    profile: Profile | None = None
    # The name before any renaming, which is the one that sharing rules and labels use.
    resource: str = GPU_RESOURCE
    sharing: Sharing | None = None

    @property
    def uuid(self) -> str:
        return self.slice.uuid if self.slice else self.gpu.uuid

    @property
    def shape(self) -> str:
        """Empty for a whole GPU."""
        return self.slice.name if self.slice else ""

    @property
    def healthy(self) -> bool:
        return not self.card.problem and self.uuid not in self.card.slice_problems


def resource_of(slice_name: str, strategy: Strategy = "mixed") -> str:
    if strategy != "mixed":
        return GPU_RESOURCE
    return f"nvidia.com/mig-{slice_name.replace('+', '.').replace(',', '.')}"


def is_named(gpu: Gpu, references: Sequence[GpuReference]) -> bool:
    return gpu.index in references or gpu.uuid in references


def physical_units(hardware: Hardware) -> list[PhysicalDevice]:
    """Everything that CUDA can run on: each slice of a MIG card, and each other card."""
    return [unit for card in hardware.cards if card.gpu for unit in _of_card(card, card.gpu)]


def units(
    hardware: Hardware, spec: PolicySpec, leaving: frozenset[str] = frozenset()
) -> list[PhysicalDevice]:
    """What `spec` offers, less the UUIDs in `leaving`."""
    strategy = spec.mig.strategy
    if strategy == "none":
        found = [PhysicalDevice(card, card.gpu) for card in hardware.cards if card.gpu]
    else:
        found = physical_units(hardware)
    found = [u for u in found if u.uuid not in leaving and not is_named(u.gpu, spec.exclude)]
    if strategy == "single" and found:
        found = list(_single(found))
    return [replace(unit, sharing=_rule(unit, spec.sharing)) for unit in found]


def limited_to_one(hardware: Hardware, spec: PolicySpec) -> frozenset[str]:
    """The resources of which the node's agent refuses a container more than one."""
    return frozenset(
        rule.rename or rule.resource
        for rule in spec.sharing
        if rule.limit_one
        for card in hardware.cards
        if card.gpu and not is_named(card.gpu, spec.exclude)
        if not rule.gpus or is_named(card.gpu, rule.gpus)
    )


def _of_card(card: Card, gpu: Gpu) -> Iterator[PhysicalDevice]:
    if not gpu.mig_enabled:
        yield PhysicalDevice(card, gpu)
    profiles = {profile.name: profile for profile in gpu.profiles}
    for instance in gpu.instances:
        for each in instance.slices:
            yield PhysicalDevice(
                card, gpu, each, profiles.get(instance.profile), resource_of(each.name)
            )


def _single(found: list[PhysicalDevice]) -> Iterator[PhysicalDevice]:
    """`nvidia.com/gpu` means one shape. If a card was cut otherwise by hand, the usual one wins."""
    counts = Counter(unit.shape for unit in found)
    usual = max(sorted(counts), key=counts.__getitem__)
    for unit in found:
        if unit.shape == usual:
            yield replace(unit, resource=GPU_RESOURCE)
        elif unit.slice:
            yield unit


def _rule(unit: PhysicalDevice, rules: Sequence[Sharing]) -> Sharing | None:
    for rule in rules:
        if rule.resource == unit.resource and (not rule.gpus or is_named(unit.gpu, rule.gpus)):
            return rule
    return None
