"""What the planner is given, and what it answers."""

from enum import StrEnum

from msgspec import Struct

from gpuyard.api.mig import MigConfig
from gpuyard.model.pods import Taint
from gpuyard.planner.mig.packing import GpuPartitions


class NodeInfo(Struct, frozen=True, kw_only=True):
    """A node, which need not exist yet. A cordoned one has the taint `CORDON`.

    `free` is what is allocatable less what bound pods ask for. It lists every resource that the
    node has, also with none free, and one that is not listed counts as none, `pods` included.

    `on_demand_gpus` are the cards under the layout on-demand. A node that has some gets its
    devices from
    them and not from `free`, less those in `unallocated`: what bound pods have yet to be given.

    `limit_one` names the time-sliced resources of which a container may have only one.
    """

    name: str
    free: dict[str, int]
    labels: dict[str, str] = {}
    taints: tuple[Taint, ...] = ()
    on_demand_gpus: tuple[GpuPartitions, ...] = ()
    unallocated: dict[str, int] = {}
    limit_one: frozenset[str] = frozenset()


class Reason(StrEnum):
    GATED = "SchedulingGated"
    NOT_OFFERED = "NotOffered"
    SELECTOR = "NodeSelector"
    AFFINITY = "NodeAffinity"
    CORDONED = "Cordoned"
    TAINT = "Taint"
    INSUFFICIENT = "InsufficientResource"
    LIMIT_ONE = "LimitOne"
    REFUSED = "SchedulerRefused"
    NEEDS_RESET = "NeedsReset"
    NO_ROOM = "NoGpuRoom"
    DRAINING = "Draining"


class FitError(Struct, frozen=True):
    """Of all the nodes, `message` speaks of those that came nearest to taking the pod."""

    reason: Reason
    message: str


class ScheduleResult(Struct, frozen=True):
    """Every pod is in `expected`, with its node, or in `unschedulable`.

    `changes` has, by node and GPU UUID, each card to cut and each to drain. A drain that is under
    way and is not listed has nobody waiting for it. `needs_partitioning` names the pods
    that the cuts are for:
    the other expected pods fit on devices that are free.
    """

    changes: dict[str, dict[str, MigConfig]]
    expected: dict[str, str]
    needs_partitioning: set[str]
    unschedulable: dict[str, FitError]
