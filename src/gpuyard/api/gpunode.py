"""GpuNode: what one node's GPUs are, and how they are doing."""

from typing import Annotated, Literal

from msgspec import field

from gpuyard.api.meta import Conditions, Model, doc
from gpuyard.api.mig import (
    MOST_MEMORY_SLICES,
    MOST_PROFILES,
    Amount,
    Instance,
    MigConfig,
    Name,
    Profile,
)
from gpuyard.api.runtime import CdiHookStatus, RuntimeStatus
from gpuyard.api.schema import bounded

DRIVER_READY = "DriverReady"
VALIDATED = "Validated"
READY = "Ready"
POLICY_APPLIED = "PolicyApplied"
# The reason of Ready on a node that the agent leaves to another device plugin.
OTHER_PLUGIN = "OtherPlugin"
# The reason of a GPU that was taken out by hand.
QUARANTINED = "Quarantined"

# The status is bounded because every controller and command holds all nodes' statuses in memory.
# With SR-IOV, each virtual function is a card on the PCI bus.
_MOST_CARDS = 1024
_MOST_RESOURCES = 256
_MOST_PODS = 16384
_Pods = Annotated[tuple[str, ...], bounded(maxItems=_MOST_PODS)]
_Profiles = Annotated[tuple[Profile, ...], bounded(maxItems=MOST_PROFILES)]

GpuState = Literal["Ready", "Waiting", "Unusable"]
MigMode = Literal["unsupported", "off", "on", "pending-on", "pending-off"]


class GpuStatus(Model, frozen=True, kw_only=True):
    """One NVIDIA card on the PCI bus, whether or not the driver can use it."""

    address: Annotated[Name, doc("PCI address.")]
    state: Annotated[GpuState, doc("Only Ready GPUs are offered to pods.")]
    reason: Annotated[Name, doc("Why it is in that state, as one CamelCase word.")]
    message: Annotated[str, doc("The cause and the next step, for people.")] = ""
    index: Annotated[int | None, doc("The index that nvidia-smi shows.")] = None
    uuid: Annotated[Name, doc("The UUID, which is also its device ID in kubelet.")] = ""
    product: Annotated[Name, doc("The model's name.")] = ""
    memory_mib: Annotated[Amount, doc("Total memory in MiB.")] = 0
    numa_node: Annotated[int | None, doc("The NUMA node that it is attached to.")] = None
    fault: Annotated[Name, doc("The hardware fault of the GPU or of one of its slices.")] = ""
    fault_since: Annotated[int, doc("When that came, in Unix seconds.")] = 0
    pci_id: Annotated[Name, doc("Vendor and device, such as 10de:2330.")] = ""
    pci_subsystem_id: Name = ""
    compute_capability: Name = ""
    mig: Annotated[MigMode, doc("The MIG mode.")] = "unsupported"
    instances: Annotated[tuple[Instance, ...], bounded(maxItems=MOST_MEMORY_SLICES)] = ()
    withheld: Annotated[
        dict[str, str], doc("By UUID, why single slices of a Ready GPU are not offered.")
    ] = field(default_factory=dict)


class DriverStatus(Model, frozen=True, kw_only=True):
    """The NVIDIA driver in use."""

    version: str
    cuda_version: Annotated[str, doc("The newest CUDA version that it supports.")]
    root: Annotated[str, doc("The directory on the node that holds its files.")]


class HostStatus(Model, frozen=True, kw_only=True):
    """What choosing a driver image depends on, and what would stop one from loading."""

    os_id: str = ""
    os_version: str = ""
    ostree_version: str = ""
    kernel: str = ""
    secure_boot: bool = False
    nvidia_default_runtime: Annotated[
        str, doc("The file, if any, whose default runtime gives GPUs to pods that ask for none.")
    ] = ""
    runtime: RuntimeStatus = RuntimeStatus()
    cdi_hook: CdiHookStatus | None = None
    subscription_files: Annotated[
        Annotated[tuple[str, ...], bounded(maxItems=16)] | None,
        doc("The paths of RHEL's or SUSE's subscription that the host has."),
    ] = None


class AppliedPolicy(Model, frozen=True, kw_only=True):
    """The policy that the node runs, which is its last good one if the newest was refused."""

    name: str
    generation: int


class LayoutStatus(Model, frozen=True, kw_only=True):
    """The MIG layout that was asked for, and how far it has come."""

    name: str
    state: Literal["pending", "rebooting", "success", "failed"]
    message: Annotated[str, doc("What it waits for, or why it failed.")] = ""
    blocked_by: Annotated[_Pods, doc("Pods in the way, as namespace/name.")] = ()
    generation: Annotated[int, doc("The GpuNode generation that this is about.")] = 0


class Withdrawal(Model, frozen=True, kw_only=True):
    """Asks the controller for a placeholder pod that takes `count` units of `resource`."""

    resource: Name
    count: Amount
    id: Annotated[Name, doc("New for each attempt.")]


class GpuNodeStatus(Model, frozen=True, kw_only=True):
    """Written by the node's agent."""

    conditions: Annotated[Conditions, bounded(maxItems=32)] = ()
    summary: Annotated[str, doc("The GPUs by model, such as `8 x NVIDIA H200`.")] = ""
    gpus: Annotated[tuple[GpuStatus, ...], bounded(maxItems=_MOST_CARDS)] = ()
    profiles: Annotated[
        dict[str, _Profiles], bounded(maxProperties=64), doc("MIG profiles by product.")
    ] = field(default_factory=dict)
    driver: DriverStatus | None = None
    host: HostStatus = HostStatus()
    policy: AppliedPolicy | None = None
    layout: LayoutStatus | None = None
    resources: Annotated[
        dict[str, Amount],
        bounded(maxProperties=_MOST_RESOURCES),
        doc("Healthy devices by resource name."),
    ] = field(default_factory=dict)
    holders: Annotated[
        dict[str, _Pods],
        bounded(maxProperties=_MOST_PODS),
        doc("Pods, as namespace/name, by GPU or slice UUID."),
    ] = field(default_factory=dict)
    withdrawals: Annotated[tuple[Withdrawal, ...], bounded(maxItems=_MOST_RESOURCES)] = ()
    injection: Annotated[str, doc("How containers get their GPUs: `cdi` or `mounts`.")] = ""
    requested_injection: Annotated[str, doc("What the policy or the install asks for.")] = "auto"
    agent_version: str = ""


class ManualAction(Model, frozen=True, kw_only=True):
    """What a person did to a GPU, on the record."""

    by: str
    time: str
    reason: str = ""


class GpuNodeSpec(Model, frozen=True, kw_only=True):
    """What the controller and `gpuyard gpu` ask of the node's agent."""

    release_driver: Annotated[bool, doc("The controller is changing the driver.")] = False
    maintenance: Annotated[
        bool, doc("For people to set: withdraw every GPU and let go of the driver.")
    ] = False
    on_demand: Annotated[
        dict[str, MigConfig],
        doc("By GPU UUID, under the layout on-demand. Others stay as they are."),
    ] = field(default_factory=dict)
    quarantine: Annotated[
        dict[str, ManualAction], doc("By UUID, GPUs that were taken out by hand.")
    ] = field(default_factory=dict)
    released: Annotated[
        dict[str, ManualAction], doc("By GPU UUID. Each new time clears the verdicts so far.")
    ] = field(default_factory=dict)
    distrusted_faults: Annotated[
        tuple[str, ...], doc("Deprecated, and has no effect. Stored objects may have it.")
    ] = ()

    @property
    def hands_off(self) -> bool:
        """Whether the agent is to offer nothing and keep NVML closed."""
        return self.release_driver or self.maintenance
