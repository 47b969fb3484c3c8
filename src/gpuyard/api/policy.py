"""GpuPolicy: how the GPUs of some nodes are driven, cut and shared."""

from typing import Annotated, Literal

from msgspec import Meta, field

from gpuyard.api.meta import Conditions, Model, doc

ON_DEMAND = "on-demand"
MOST_REPLICAS = 1000

Index = Annotated[int, Meta(ge=0, le=255)]
GpuReference = Index | str
Strategy = Literal["none", "single", "mixed"]


class LayoutEntry(Model, frozen=True, kw_only=True, rename="kebab"):
    """One entry of a layout, as in mig-parted's `mig-configs`. Later entries win."""

    devices: Annotated[Literal["all"] | tuple[Index, ...], doc("`all`, or GPU indices.")]
    mig_enabled: bool
    mig_devices: Annotated[
        dict[str, Annotated[int, Meta(ge=0, le=64)]] | None, doc("Counts by slice name.")
    ] = None
    device_filter: Annotated[
        str | tuple[str, ...], doc("PCI IDs, such as `0x233010DE`, of the cards that it is for.")
    ] = ()


class Mig(Model, frozen=True, kw_only=True):
    """How cards are cut, and under which names their slices are offered."""

    strategy: Annotated[Strategy, doc("As in NVIDIA's device plugin. Default: mixed.")] = "mixed"
    layout: Annotated[
        str,
        doc(
            "A built-in layout, on-demand, or a key of layouts. The node label "
            "nvidia.com/mig.config wins. With neither, cards are left as they are."
        ),
    ] = ""
    layouts: dict[str, tuple[LayoutEntry, ...]] = field(default_factory=dict)
    evict: Annotated[bool, doc("Evict the pods that are in a layout's way.")] = False
    reboot: Annotated[bool, doc("Reboot a node with no GPU pods if a mode change needs it.")] = (
        False
    )


class Sharing(Model, frozen=True, kw_only=True):
    """Time-slicing. Replicas of one device share its memory and its faults."""

    resource: Annotated[str, doc("Such as nvidia.com/gpu or nvidia.com/mig-1g.10gb.")]
    replicas: Annotated[int, Meta(ge=2, le=MOST_REPLICAS)]
    gpus: Annotated[tuple[GpuReference, ...], doc("Indices or UUIDs. Default: all.")] = ()
    rename: Annotated[str, doc("Offer the replicas as this, such as nvidia.com/gpu.shared.")] = ""
    limit_one: Annotated[bool, doc("Refuse a container that asks for more than one.")] = False
    placement: Annotated[
        Literal["spread", "packed"], doc("Fill the emptiest device first, or the fullest.")
    ] = "spread"


class Upgrade(Model, frozen=True, kw_only=True):
    """How a change of driver rolls through the nodes."""

    max_unavailable: Annotated[int | str, doc("Nodes, or a percentage. Default: 1.")] = 1
    evict: Annotated[bool, doc("Evict GPU pods instead of waiting for them to end.")] = False
    timeout_seconds: Annotated[
        int, Meta(ge=1), doc("How long a new driver may take to become ready. Default: 1200.")
    ] = 1200


class DriverSettings(Model, frozen=True, kw_only=True):
    """Where a node's driver comes from."""

    source: Annotated[
        Literal["auto", "host", "container"],
        doc("auto, the default, runs the driver's image only on nodes that have no driver."),
    ] = "auto"
    version: Annotated[str, doc("Such as 580.178.04, in quotes. Default: gpuyard's choice.")] = ""
    image: Annotated[str, doc("The driver image without its tag. Default: NVIDIA's.")] = ""
    image_pull_secrets: tuple[str, ...] = ()
    precompiled: Annotated[bool, doc("Use the image that is built for the node's kernel.")] = False
    kernel_module: Literal["auto", "open", "proprietary"] = "auto"
    grace_seconds: Annotated[
        int, Meta(ge=0), doc("How long auto waits for a host's driver to appear. Default: 120.")
    ] = 120
    upgrade: Upgrade = Upgrade()


class PolicySpec(Model, frozen=True, kw_only=True):
    """Of the policies that match a node, the one with the highest priority applies, whole."""

    node_selector: Annotated[dict[str, str], doc("Node labels. Default: every node.")] = field(
        default_factory=dict
    )
    priority: int = 0
    injection: Annotated[
        Literal["auto", "cdi", "mounts"], doc("How containers get GPUs. Default: as installed.")
    ] = "auto"
    driver: DriverSettings = DriverSettings()
    mig: Mig = field(default_factory=Mig)
    sharing: tuple[Sharing, ...] = ()
    exclude: Annotated[
        tuple[GpuReference, ...], doc("Indices or UUIDs of GPUs that are never offered or cut.")
    ] = ()


class PolicyStatus(Model, frozen=True, kw_only=True):
    """Written by the controller."""

    conditions: Conditions = ()
    nodes: Annotated[int, doc("GPU nodes for which this policy wins.")] = 0
    applied: Annotated[int, doc("Of those, the nodes that run its current generation.")] = 0
