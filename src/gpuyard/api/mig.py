"""MIG: what a card can be cut into, and how it is cut now."""

from typing import Annotated

from msgspec import field

from gpuyard.api.meta import Model, doc
from gpuyard.api.schema import bounded

# Far beyond today's cards, which have up to 12 memory slices.
MOST_MEMORY_SLICES = 64
MOST_PROFILES = 64

Name = Annotated[str, bounded(maxLength=256)]
Amount = Annotated[int, bounded(minimum=0, maximum=2**32)]
_Size = Annotated[int, bounded(minimum=0, maximum=MOST_MEMORY_SLICES)]


class Profile(Model, frozen=True, kw_only=True):
    """A shape of GPU instance, as the card describes it."""

    name: Annotated[Name, doc("Such as `3g.40gb` or `1g.10gb+me`.")]
    id: Annotated[int, doc("The profile ID that nvidia-smi shows.")]
    compute_slices: _Size
    size: Annotated[_Size, doc("How many memory slices it covers.")]
    starts: Annotated[
        tuple[_Size, ...],
        bounded(maxItems=MOST_MEMORY_SLICES),
        doc("The memory slices at which it may begin."),
    ]
    max_count: Annotated[Amount, doc("The most instances of it that one card can hold.")]
    memory_mib: Amount
    multiprocessors: Amount
    copy_engines: int = 0
    decoders: int = 0
    encoders: int = 0
    jpeg_engines: int = 0
    ofa_engines: int = 0


class Slice(Model, frozen=True, kw_only=True):
    """A compute instance: the MIG device that a pod gets."""

    uuid: Name
    name: Annotated[Name, doc("Its instance's profile, or `1c.3g.40gb` for a part of one.")]
    id: Annotated[int, doc("The compute instance ID.")]
    compute_slices: _Size
    multiprocessors: int = 0


class Instance(Model, frozen=True, kw_only=True):
    """A GPU instance. It usually holds one slice that fills it; with none it is unusable."""

    id: Annotated[int, doc("The GPU instance ID.")]
    profile: Name
    start: Annotated[int, bounded(minimum=-1, maximum=MOST_MEMORY_SLICES)]
    size: _Size
    slices: Annotated[tuple[Slice, ...], bounded(maxItems=MOST_MEMORY_SLICES)] = ()


class MigConfig(Model, frozen=True, kw_only=True):
    """How one card should be cut."""

    mig: bool
    slices: Annotated[dict[str, int], doc("Counts by slice name.")] = field(default_factory=dict)
