"""GpuPool: machines of one type that a cloud adds and removes, and who decides when."""

import re
from typing import Annotated, Literal, get_args, get_type_hints

from msgspec import Meta, field

from gpuyard.api.meta import Conditions, Model, doc
from gpuyard.api.mig import Profile
from gpuyard.api.providers.aks import Aks
from gpuyard.api.providers.eks import Eks
from gpuyard.api.schema import checked
from gpuyard.errors import UsageError

# Whether the controller can read the pool and does what `scaler` says.
READY = "Ready"
# False while no group would take an order: after a stock-out, or boots that brought no GPU.
CAN_GROW = "CanGrow"

MAX_NODES = 1000
MAX_FAILED_BOOTS = 3
DURATION = r"([0-9]{1,5}[hms]){1,3}"
_UNITS = {"h": 3600, "m": 60, "s": 1}

ProviderName = Literal["eks", "aks", "openshift", "sandbox"]
Scaler = Literal["gpuyard", "cluster-autoscaler"]
Duration = Annotated[str, Meta(pattern=f"^{DURATION}$")]
Count = Annotated[int, Meta(ge=0, le=MAX_NODES)]


def seconds(duration: str) -> int:
    """Of a duration such as `1m30s`."""
    if not re.fullmatch(DURATION, duration):
        raise UsageError(f"{duration[:40]!r} is no duration.", "Write it like 90s, 2m or 1h30m.")
    return sum(int(n) * _UNITS[unit] for n, unit in re.findall(r"([0-9]+)([hms])", duration))


class PoolTaint(Model, frozen=True, kw_only=True):
    """A taint that every node of the pool keeps."""

    key: str
    value: str = ""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] = "NoSchedule"


class PoolSpec(Model, frozen=True, kw_only=True):
    """`gpuyard pool create` makes the cloud's groups to match. Editing this changes no group."""

    provider: ProviderName
    instance_type: Annotated[
        str, Meta(min_length=1), doc("The cloud's name for it. In a sandbox, such as l4:1.")
    ]
    max: Annotated[int, Meta(ge=1, le=MAX_NODES), doc("The most nodes, over all zones.")]
    min: Annotated[Count, doc("The fewest nodes. Default: 0.")] = 0
    scaler: Annotated[Scaler, doc("Who adds and removes nodes. Default: gpuyard.")] = "gpuyard"
    priority: Annotated[int, doc("Pools with a higher one are bought from first.")] = 0
    idle_timeout: Annotated[Duration, doc("How long a node may be idle. Default: 2m.")] = "2m"
    boot_timeout: Annotated[
        Duration, doc("How long a new machine may take to offer its GPUs. Default: 15m.")
    ] = "15m"
    retry: Annotated[int, doc("Change it to end every back-off of the pool at once.")] = 0
    labels: Annotated[dict[str, str], doc("Labels of its nodes.")] = field(default_factory=dict)
    taints: tuple[PoolTaint, ...] = ()
    zones: Annotated[tuple[str, ...], doc("Default: every zone that offers the type.")] = ()
    spot: Annotated[bool, doc("Use spare capacity, which the cloud may take back.")] = False
    disk_gib: Annotated[int, Meta(ge=0), doc("The boot disk's size. Default: by provider.")] = 0
    adopt: Annotated[
        tuple[str, ...], doc("Existing groups to use. gpuyard then makes and deletes none.")
    ] = ()
    eks: Eks | None = None
    aks: Aks | None = None


# The type of each provider's own part of the spec, for those that have one.
PROVIDER_PARTS: dict[str, type[Model]] = {
    name: get_args(hint)[0]
    for name, hint in get_type_hints(PoolSpec).items()
    if name in get_args(ProviderName)
}

CheckedSpec = Annotated[
    PoolSpec,
    checked(
        {
            "!has(self.min) || self.min <= self.max": "min is above max",
            "has(self.eks) == (self.provider == 'eks')": "the provider eks, alone, needs eks",
            "has(self.aks) == (self.provider == 'aks')": "the provider aks, alone, needs aks",
            "self.provider == oldSelf.provider && self.instanceType == oldSelf.instanceType": (
                "provider and instanceType are fixed; make another pool"
            ),
        }
    ),
]


class Shape(Model, frozen=True, kw_only=True):
    """What a node of the pool has."""

    gpus: Annotated[int, doc("NVIDIA GPUs.")]
    product: Annotated[str, doc("Their model, such as A10G or NVIDIA H100 80GB HBM3.")]
    gpu_memory_mib: Annotated[int, doc("Of each. 0 if the cloud does not say.")] = 0
    allocatable: Annotated[
        dict[str, int], doc("What kubelet leaves to pods: cpu in millicores, memory, pods.")
    ]
    pci_id: Annotated[str, doc("This and what follows are known once a node has run.")] = ""
    compute_capability: str = ""
    profiles: tuple[Profile, ...] = ()


class GroupStatus(Model, frozen=True, kw_only=True):
    """One node group, agent pool or MachineSet. Times are in Unix seconds."""

    name: str
    zone: str = ""
    size: Annotated[int, doc("The machines that the cloud has been asked for.")] = 0
    labels: Annotated[dict[str, str], doc("Those that a new node will have.")] = field(
        default_factory=dict
    )
    taints: tuple[PoolTaint, ...] = ()
    arriving: Annotated[int, doc("Machines that are ordered and offer no GPUs yet.")] = 0
    ordered_at: Annotated[int, doc("Since when it has had fewer machines than that.")] = 0
    failures: Annotated[int, doc("Orders that failed in a row.")] = 0
    failed_at: int = 0
    retry_at: Annotated[int, doc("Nothing is ordered here before then.")] = 0
    reason: Annotated[str, doc("Why the last order failed, as one CamelCase word.")] = ""
    message: str = ""


class PoolStatus(Model, frozen=True, kw_only=True):
    """Written by the controller."""

    conditions: Conditions = ()
    size: Annotated[int, doc("The machines that the cloud has been asked for.")] = 0
    ready: Annotated[int, doc("Nodes whose GPUs have come.")] = 0
    arriving: Annotated[int, doc("Machines that are ordered and offer no GPUs yet.")] = 0
    groups: tuple[GroupStatus, ...] = ()
    shape: Shape | None = None
    offer: Annotated[
        dict[str, int], doc("A new node's devices after slicing and sharing, by resource.")
    ] = field(default_factory=dict)
    kept: Annotated[
        dict[str, str], doc("By node, why one that does no GPU work is not removed.")
    ] = field(default_factory=dict)
    failed_boots: Annotated[int, doc("Machines in a row whose GPUs never came.")] = 0
    boot_failure: Annotated[str, doc("What was wrong with the last of them.")] = ""
    retry: Annotated[int, doc("The spec's retry that the back-offs date from.")] = 0
