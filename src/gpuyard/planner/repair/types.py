"""The input and the result of the repair planner. Times are in Unix seconds."""

from collections.abc import Mapping

from msgspec import Struct

from gpuyard.api.gpunode import GpuNodeSpec, GpuNodeStatus, GpuStatus
from gpuyard.api.policy import PolicySpec
from gpuyard.api.repair import RepairRecord, RepairStep

DAY = 86400


class Holder(Struct, frozen=True, kw_only=True):
    """A GPU pod of the node. `started` is by the node's clock, and None until kubelet reports."""

    started: float | None
    terminating: bool = False
    # Why the pod is never evicted, to follow the pod's name, such as "has no controller".
    protection: str = ""


class RepairInput(Struct, frozen=True, kw_only=True):
    """What is known about one node. `snapshot.repair.repair_input` builds this."""

    spec: GpuNodeSpec
    status: GpuNodeStatus
    policy: PolicySpec
    now: float
    # By `namespace/name`. The agent is not trusted, so the other names in its status are ignored.
    pods: Mapping[str, Holder] = {}
    policy_invalid: bool = False
    # Whether the fault alarm is raised.
    paused: bool = False
    # Sentences: why the agent cannot act now, and why the node must not be drained.
    unavailable: str = ""
    drain_veto: str = ""


class RepairPlan(Struct, frozen=True, kw_only=True):
    """The next step for one GPU. `message` says what happens next, and what that waits for."""

    gpu: GpuStatus
    step: RepairStep
    message: str
    # What to store before anything is done. None if gpuyard has had nothing to do for the GPU.
    record: RepairRecord | None
    # The keys of the pods that lose the device, once `evict_at` has come.
    evict: tuple[str, ...] = ()
    evict_at: float = 0
    # The pods whose CUDA work has ended and that are not evicted, each with its `protection`.
    protected: Mapping[str, str] = {}
    # The ID of the reset that is approved, if any.
    reset: str = ""
    # Whether the GPU should be back soon, so that no node is added in its place.
    arriving: bool = False
