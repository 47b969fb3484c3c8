"""What the metrics are made from: what the agent knows, and what was last read from the cards."""

from collections.abc import Mapping, Sequence

from msgspec import Struct, field

from gpuyard.api.gpunode import LayoutStatus
from gpuyard.model.allocations import DeviceAllocation
from gpuyard.model.hardware import Gpu, Hardware
from gpuyard.model.readings import Reading


class View(Struct, frozen=True):
    """Asked for at every scrape and every two seconds, so it must cost little and never wait."""

    hardware: Hardware | None = None
    # None while kubelet does not say.
    holders: Sequence[DeviceAllocation] | None = None
    layout: LayoutStatus | None = None
    # These three are by the card's UUID. `xids` counts each code.
    healthy: Mapping[str, bool] = field(default_factory=dict)
    xids: Mapping[tuple[str, int], int] = field(default_factory=dict)
    last_xid: Mapping[str, int] = field(default_factory=dict)
    # From a pod's UID to its `namespace/name`.
    pod_uids: Mapping[str, str] = field(default_factory=dict)
    # For each step, how often it ran and its seconds in all.
    timings: Mapping[str, tuple[int, float]] = field(default_factory=dict)


class Sample(Struct, frozen=True):
    # The card as it was cut then.
    gpu: Gpu
    reading: Reading
    # From a process ID to its pod's UID, which is empty outside a pod.
    owners: Mapping[int, str]
    unix_time: float
    monotonic_time: float
    # Rates need two readings, so the first has none.
    first: bool
