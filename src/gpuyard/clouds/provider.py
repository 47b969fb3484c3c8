"""What gpuyard needs of a cloud."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from enum import StrEnum
from typing import Literal, Protocol

from msgspec import Struct

from gpuyard.api.pool import PoolSpec, Shape
from gpuyard.errors import GpuyardError
from gpuyard.kube.client import Client
from gpuyard.kube.errors import Conflict, Forbidden, KubeError, TooManyRequests, Unreachable
from gpuyard.model.pods import Taint


class Cause(StrEnum):
    STOCK_OUT = "OutOfStock"
    QUOTA = "QuotaExceeded"
    DENIED = "AccessDenied"
    # Throttled, timed out, or in the middle of another operation. The same call may soon work.
    BUSY = "CloudBusy"
    OTHER = "CloudError"


class CloudError(GpuyardError):
    """All that a provider lets out of its SDK. The text holds no credential."""

    def __init__(self, cause: Cause, message: str, next_step: str = "") -> None:
        super().__init__(message, next_step)
        self.cause = cause


def cause_of(error: KubeError) -> Cause:
    """For the providers whose cloud is reached through the API server."""
    if isinstance(error, Conflict | TooManyRequests | Unreachable):
        return Cause.BUSY
    return Cause.DENIED if isinstance(error, Forbidden) else Cause.OTHER


class Failure(Struct, frozen=True):
    """Why an order was not filled. `time` is in Unix seconds, or 0 if it can only be current."""

    cause: Cause
    message: str
    time: float = 0


class Machine(Struct, frozen=True, kw_only=True):
    """`provider_id` is its Node's `spec.providerID` but for letter case, once that is known.

    `created` is in Unix seconds, or 0 if the cloud does not say. A `failed` one will never run.
    """

    name: str
    provider_id: str = ""
    state: Literal["up", "failed", "deleting"] = "up"
    created: float = 0


class NodeGroup(Struct, frozen=True, kw_only=True):
    """A node group, an agent pool or a MachineSet.

    `size` is the number asked for, which leaves out machines that are being deleted. `labels` and
    `taints` are a new node's, with those that the cloud adds. `failure` is set only while some of
    `size` is not `up`. `owner` names another engine that scales it, with the sign of that.
    """

    name: str
    zone: str = ""
    size: int = 0
    machines: tuple[Machine, ...] = ()
    labels: dict[str, str] = {}
    taints: tuple[Taint, ...] = ()
    failure: Failure | None = None
    owner: str = ""


class Step(Struct, frozen=True):
    """One change, in words such as `Create the role X`. `run` returns when it is complete."""

    title: str
    run: Callable[[], Awaitable[None]]


class CreatePlan(Struct, frozen=True, kw_only=True):
    """What is still to do. Making it changes nothing, and after a failure it has fewer steps.

    `spec` has the defaults filled in that the controller could not find out, and `groups` are as
    they will be. `notes` are findings and warnings. `advice` is for afterwards, as (title, text).
    """

    spec: PoolSpec
    shape: Shape
    groups: tuple[NodeGroup, ...]
    steps: tuple[Step, ...]
    notes: tuple[str, ...] = ()
    advice: tuple[tuple[str, str], ...] = ()


class NodeGroups(Protocol):
    """The node groups of one pool, as the controller reads and scales them all day.

    Every method is safe to repeat, has a deadline, never blocks the event loop, and reports the
    cloud's errors as CloudError.
    """

    # Seconds between reads while machines come or go. A settled pool is read less often.
    poll_seconds: float

    async def shape(self) -> Shape:
        """Return the GPUs, CPU and memory of the pool's instance type."""

    async def groups(self) -> Sequence[NodeGroup]:
        """Return the pool's node groups in the order in which to scale them up, or none."""

    async def grow(self, group: str, size: int) -> None:
        """Raise a group's size to `size`, and return once the cloud has accepted the request.

        Does nothing if the group is that large already.
        """

    async def remove(self, group: str, machine: str) -> None:
        """Delete that machine and no other, and lower the group's size by one.

        Does nothing if the machine is already gone or being deleted.
        """

    async def cancel(self, group: str) -> None:
        """Give up on machines that failed or were never created. Machines that are `up` stay."""

    async def sync_autoscaler_tags(self, devices: Mapping[str, Mapping[str, int]]) -> None:
        """Update the groups' size limits, and the tags from which cluster-autoscaler plans.

        `devices` maps a group's name to what a new node of it will advertise, as counts by
        resource name. Only what differs is written.
        """


class PoolProvisioner(Protocol):
    """Creates and deletes one pool's cloud resources, once, with an administrator's credentials.

    Both methods only read. They return steps, which the caller shows and then runs in order.
    """

    async def plan_create(self) -> CreatePlan:
        """Check the instance type, zones and quota, and plan whatever does not exist yet.

        Raises GpuyardError if the pool cannot be created as specified.
        """

    async def plan_delete(self) -> Sequence[Step]:
        """Plan to delete what `plan_create` made, as proven by its tags.

        An adopted group is kept, and only loses the tags that gpuyard put on it.
        """


class Provider:
    """One cloud's implementations of the two protocols. The registry lists the subclasses.

    Both are called with a pool's name, its spec and a client of the cluster, and must make no
    request yet.
    """

    node_groups: Callable[[str, PoolSpec, Client], NodeGroups]
    provisioner: Callable[[str, PoolSpec, Client], PoolProvisioner]
