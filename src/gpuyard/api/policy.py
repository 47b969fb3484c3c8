"""GpuPolicy: how the GPUs of some nodes are driven, cut and shared."""

from typing import Annotated, Literal

from msgspec import Meta, field

from gpuyard.api.extra_devices import ExtraDevices
from gpuyard.api.meta import Conditions, Model, doc
from gpuyard.api.schema import checked

ON_DEMAND = "on-demand"
MOST_REPLICAS = 1000
MOST_RULES = 64

# The API server's share of model.policy.mistakes, so that kubectl refuses them too.
RESOURCE = r"nvidia\.com/(gpu|mig-[A-Za-z0-9_.-]+)"
NEW_NAME = r"nvidia\.com/[A-Za-z0-9]([A-Za-z0-9_.-]{0,38}[A-Za-z0-9])?"
GPU_UUID = r"GPU-[0-9a-f-]{36}"
DRIVER_VERSION = r"[0-9]{3}(\.[0-9]+){0,2}"
BUDGET = r"[1-9][0-9]*|([1-9][0-9]?|100)%"
OUTPUT_LABEL = (
    r"nvidia\.com/(mig-.*|mig\.strategy|mig\.config\.state|gpu\.shared\..*"
    r"|gpu\.(count|memory|replicas|sharing-strategy|multiprocessors|slices\..*|engines\..*))"
)


def _matching(pattern: str, message: str) -> Meta:
    return checked({f"self.matches(r'^({pattern})$')": message}, maxLength=100)


_SELECTOR = checked(
    {
        f"self.all(key, !key.matches(r'^{OUTPUT_LABEL}$'))": (
            "policies themselves change one of these labels; select on another"
        ),
        "!('nvidia.com/gpu.product' in self)"
        " || !self['nvidia.com/gpu.product'].matches('-MIG-|-SHARED$')": (
            "give the model's plain name in nvidia.com/gpu.product, without -MIG- or -SHARED"
        ),
    },
    maxProperties=64,
)
_ONE_RULE_EACH = checked(
    {
        "self.all(a, has(a.gpus) && size(a.gpus) > 0"
        " || self.exists_one(b, b.resource == a.resource))": (
            "two rules share the same devices; give each its own gpus"
        )
    },
)
_SLICES_NEED_MIG = checked(
    {
        "self.mig__dash__enabled || !has(self.mig__dash__devices)"
        " || size(self.mig__dash__devices) == 0": "slices need mig-enabled: true"
    }
)

Index = Annotated[int, Meta(ge=0, le=255)]
GpuReference = Annotated[Index | str, Meta(extra_json_schema={"pattern": f"^{GPU_UUID}$"})]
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
    layouts: Annotated[
        dict[str, tuple[Annotated[LayoutEntry, _SLICES_NEED_MIG], ...]],
        doc("Layouts by name, as in mig-parted's mig-configs."),
    ] = field(default_factory=dict)
    evict: Annotated[bool, doc("Evict the pods that are in a layout's way.")] = False
    reboot: Annotated[bool, doc("Reboot a node with no GPU pods if a mode change needs it.")] = (
        False
    )


class Sharing(Model, frozen=True, kw_only=True):
    """Time-slicing. Replicas of one device share its memory and its faults."""

    resource: Annotated[
        str,
        doc("Such as nvidia.com/gpu or nvidia.com/mig-1g.10gb."),
        _matching(RESOURCE, "name nvidia.com/gpu or a slice, such as nvidia.com/mig-1g.10gb"),
    ]
    replicas: Annotated[int, Meta(ge=2, le=MOST_REPLICAS)]
    gpus: Annotated[tuple[GpuReference, ...], doc("Indices or UUIDs. Default: all.")] = ()
    rename: Annotated[
        str,
        doc("Offer the replicas as this, such as nvidia.com/gpu.shared."),
        _matching(f"|{NEW_NAME}", "give nvidia.com/ and a name of up to 40 characters"),
    ] = ""
    limit_one: Annotated[bool, doc("Refuse a container that asks for more than one.")] = False
    placement: Annotated[
        Literal["spread", "packed"], doc("Fill the emptiest device first, or the fullest.")
    ] = "spread"


class Upgrade(Model, frozen=True, kw_only=True):
    """How a change of driver rolls through the nodes."""

    max_unavailable: Annotated[
        int | str,
        doc("Nodes, or a percentage. Default: 1."),
        Meta(extra_json_schema={"minimum": 1, "pattern": f"^({BUDGET})$"}),
    ] = 1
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
    version: Annotated[
        str,
        doc("Such as 580.178.04, in quotes. Default: gpuyard's choice."),
        _matching(f"|{DRIVER_VERSION}", "write it as 580.178.04, or as a branch such as 580"),
    ] = ""
    image: Annotated[
        str, doc("A repository, or one image by its tag or digest. Default: NVIDIA's repository.")
    ] = ""
    image_pull_secrets: tuple[str, ...] = ()
    precompiled: Annotated[bool, doc("Use the image that is built for the node's kernel.")] = False
    kernel_module: Literal["auto", "open", "proprietary"] = "auto"
    grace_seconds: Annotated[
        int, Meta(ge=0), doc("How long auto waits for a host's driver to appear. Default: 120.")
    ] = 120
    upgrade: Upgrade = Upgrade()


class PolicySpec(Model, frozen=True, kw_only=True):
    """Of the policies that match a node, the one with the highest priority applies, whole."""

    node_selector: Annotated[
        dict[str, str], doc("Node labels. Default: every node."), _SELECTOR
    ] = field(default_factory=dict)
    priority: int = 0
    injection: Annotated[
        Literal["auto", "cdi", "mounts"], doc("How containers get GPUs. Default: as installed.")
    ] = "auto"
    driver: DriverSettings = DriverSettings()
    mig: Mig = field(default_factory=Mig)
    sharing: Annotated[tuple[Sharing, ...], Meta(max_length=MOST_RULES), _ONE_RULE_EACH] = ()
    exclude: Annotated[
        tuple[GpuReference, ...], doc("Indices or UUIDs of GPUs that are never offered or cut.")
    ] = ()
    extra_devices: ExtraDevices = ExtraDevices()


class PolicyStatus(Model, frozen=True, kw_only=True):
    """Written by the controller."""

    conditions: Conditions = ()
    nodes: Annotated[int, doc("GPU nodes for which this policy wins.")] = 0
    applied: Annotated[int, doc("Of those, the nodes that run its current generation.")] = 0
