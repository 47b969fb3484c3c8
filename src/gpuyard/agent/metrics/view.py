"""The inputs of the metrics: the agent's current state, and the last samples of the GPUs."""

from collections.abc import Mapping, Sequence

from msgspec import Struct, field

from gpuyard.api.gpunode import LayoutStatus
from gpuyard.model.allocations import DeviceAllocation
from gpuyard.model.hardware import Gpu, Hardware
from gpuyard.model.readings import Reading


class MetricsView(Struct, frozen=True):
    """The part of the agent's state that the metrics show.

    The exporter asks for a view at every scrape and every two seconds, so building one must be
    cheap and must never wait.
    """

    hardware: Hardware | None = None
    # The devices that kubelet has allocated. None while kubelet does not answer.
    holders: Sequence[DeviceAllocation] | None = None
    layout: LayoutStatus | None = None
    # These three are by GPU UUID. `xids` counts each Xid code.
    healthy: Mapping[str, bool] = field(default_factory=dict)
    xids: Mapping[tuple[str, int], int] = field(default_factory=dict)
    last_xid: Mapping[str, int] = field(default_factory=dict)
    # The NVLink errors that were not fatal, which `xids` leaves out.
    nvlink_notices: Mapping[tuple[str, int], int] = field(default_factory=dict)
    # By the NVSwitch's PCI address, the SXid, and whether it was fatal.
    sxids: Mapping[tuple[str, int, bool], int] = field(default_factory=dict)
    reads_kernel_log: bool | None = None
    # From a pod's UID to its `namespace/name`.
    pod_uids: Mapping[str, str] = field(default_factory=dict)
    # For each step, how often it ran and its seconds in all.
    timings: Mapping[str, tuple[int, float]] = field(default_factory=dict)


class Sample(Struct, frozen=True):
    """One reading of a GPU, with the time of the reading and the pods of its processes."""

    # The GPU, with the MIG partitions that it had at the time.
    gpu: Gpu
    reading: Reading
    # From a process ID to its pod's UID, which is empty outside a pod.
    owners: Mapping[int, str]
    unix_time: float
    monotonic_time: float
    # Whether this is the GPU's first sample, which has no rates: a rate needs two readings.
    first: bool
