"""What is known of one pool: the cloud's last word, our orders since, and the back-offs.

The cloud's sizes count what has been ordered, and a Node's annotation says that it has arrived.
So a new controller counts the same, and takes only the back-offs from the pool's status.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from gpuyard.api.meta import Condition
from gpuyard.api.pool import MAX_FAILED_BOOTS, GroupStatus, PoolStatus, PoolTaint, seconds
from gpuyard.clouds.provider import Cause, Failure, Machine, NodeGroup
from gpuyard.controller.autoscaler.nodes import has_arrived
from gpuyard.kube.objects import GpuPool, Node
from gpuyard.snapshot.pods import seconds_of

_FIRST_BACK_OFF = 300
_LONGEST_BACK_OFF = 1800
# For this long, a write that the cloud has accepted outweighs a read that does not show it.
_LAG_SECONDS = 120
# Between the cloud's clock and ours.
_SKEW_SECONDS = 30


class PoolMachine(NamedTuple):
    group: str
    machine: Machine
    node: Node | None

    @property
    def arrived(self) -> bool:
        return bool(self.node and has_arrived(self.node))


@dataclass
class ScaleUpRequest:
    size: int
    accepted_at: float | None = None


@dataclass
class PoolState:
    """`node_of` finds a Node by its provider ID. Times are in Unix seconds."""

    pool: GpuPool
    node_of: Callable[[str], Node | None]
    groups: Sequence[NodeGroup] | None = None
    # None until the first read has ended, one way or the other.
    ready: Condition | None = None
    orders: dict[str, ScaleUpRequest] = field(default_factory=dict)
    # By machine name: when we had it deleted, and those whose GPUs will not come.
    removed: dict[str, float] = field(default_factory=dict)
    condemned: set[str] = field(default_factory=set)
    kept: dict[str, str] = field(default_factory=dict)
    _first_seen: dict[str, float] = field(default_factory=dict)
    _missing_since: dict[str, float] = field(default_factory=dict)
    _by_id: dict[str, tuple[str, Machine]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.status: PoolStatus = self.pool.status
        self._records = {record.name: record for record in self.status.groups}

    @property
    def scales(self) -> bool:
        """Whether adding and removing its machines is up to us, and possible."""
        ours = self.pool.spec.scaler == "gpuyard" and not self.pool.deleting
        return ours and self.ready is not None and self.ready.status == "True"

    def follow(self, pool: GpuPool) -> None:
        self.pool = pool
        if pool.spec.retry != self.status.retry:
            self.status = replace(self.status, retry=pool.spec.retry)
            self._forgive_boots()
            for name in self._records:
                self._note(name, failures=0, retry_at=0, reason="", message="")

    def read(self, groups: Sequence[NodeGroup], now: float) -> None:
        self.groups = groups
        there = {machine.name for group in groups for machine in group.machines}
        self._by_id = {
            machine.provider_id.lower(): (group.name, machine)
            for group in groups
            for machine in group.machines
            if machine.provider_id
        }
        # A deletion can be accepted and still fail. The machine is then ours to delete again.
        self.removed = {
            name: at
            for name, at in self.removed.items()
            if name in there and now < at + _LAG_SECONDS
        }
        self.condemned &= there
        self._first_seen = {name: self._first_seen.get(name, now) for name in there}
        self.orders = {
            group.name: order
            for group in groups
            if (order := self.orders.get(group.name))
            and order.size > self._size_in_cloud(group)
            and now < (order.accepted_at or now) + _LAG_SECONDS
        }
        for group in groups:
            short = self.size_of(group) > len(self._up(group))
            since = self._record(group.name).ordered_at or int(now)
            self._note(group.name, ordered_at=since if short else 0)

    def members(self) -> list[PoolMachine]:
        """The machines that are up, or on their way."""
        return [
            PoolMachine(group.name, machine, self.node_of(machine.provider_id))
            for group in self.groups or ()
            for machine in self._up(group)
        ]

    def knows(self, provider_id: str) -> bool:
        return provider_id.lower() in self._by_id

    def member(self, provider_id: str) -> PoolMachine | None:
        if (found := self._by_id.get(provider_id.lower())) and self._is_up(found[1]):
            return PoolMachine(*found, self.node_of(provider_id))
        return None

    def absent(self) -> Iterator[str]:
        """Its nodes that count as arriving and not as there, and those that are being deleted."""
        for provider_id, (_, machine) in self._by_id.items():
            if node := self.node_of(provider_id):
                decided = has_arrived(node) or machine.name in self.condemned
                if not (decided and self._is_up(machine)):
                    yield node.metadata.name

    def size_of(self, group: NodeGroup) -> int:
        order = self.orders.get(group.name)
        return max(self._size_in_cloud(group), order.size if order else 0)

    @property
    def size(self) -> int:
        return sum(map(self.size_of, self.groups or ()))

    def order(self, name: str, count: int, now: float) -> None:
        group = next(each for each in self.groups or () if each.name == name)
        # More pods must not put off the time-out of an order that the cloud does not accept.
        if name not in self.orders or self.orders[name].accepted_at:
            self._note(name, ordered_at=int(now))
        self.orders[name] = ScaleUpRequest(self.size_of(group) + count)

    def take_out(self, member: PoolMachine, now: float) -> None:
        """Call it before the cloud is told, so that no order is sized with the machine in it."""
        self.removed[member.machine.name] = now
        if order := self.orders.get(member.group):
            order.size -= 1

    def failure_of(self, group: NodeGroup, now: float) -> Failure | None:
        """Why the group will not get the machines that it lacks, if that is clear by now."""
        record, failure = self._record(group.name), group.failure
        if any(machine.state == "failed" for machine in group.machines):
            return failure or Failure(Cause.OTHER, "A machine failed to start.")
        if not record.ordered_at:
            return None
        stale = max(record.failed_at, record.ordered_at - _SKEW_SECONDS)
        if failure and not 0 < failure.time <= stale:
            return failure
        if now > record.ordered_at + seconds(timeout := self.pool.spec.boot_timeout):
            return Failure(Cause.OTHER, f"The cloud made no machine within {timeout}.")
        return None

    def back_off(self, name: str, failure: Failure, now: float) -> bool:
        """Whether that is news. A quota is the region's, so it closes every zone."""
        self.orders.pop(name, None)
        self._note(name, failed_at=int(max(now, failure.time)))
        if self._record(name).retry_at > now:
            return False
        everywhere = failure.cause == Cause.QUOTA
        for each in [group.name for group in self.groups or ()] if everywhere else [name]:
            failures = self._record(each).failures
            delay = min(_FIRST_BACK_OFF * 2 ** min(failures, 10), _LONGEST_BACK_OFF)
            said = {"reason": str(failure.cause), "message": failure.message}
            self._note(each, failures=failures + 1, retry_at=int(now + delay), **said)
        return True

    def deadline_of(self, member: PoolMachine) -> float:
        """For its GPUs to come. An adopted machine, or a Node made anew, gets the whole time."""
        timeout = seconds(self.pool.spec.boot_timeout)
        joined = seconds_of(member.node.metadata.creation_timestamp) if member.node else 0
        began = member.machine.created or joined or self._first_seen[member.machine.name]
        deadline = max(began, seconds_of(self.pool.metadata.creation_timestamp)) + timeout
        return deadline if joined <= deadline else joined + timeout

    def missing(self, now: float) -> Iterator[tuple[PoolMachine, bool]]:
        """Those that have had no Node for the boot timeout, and whether they never had one."""
        members = {each.machine.name: each for each in self.members() if not each.node}
        self._missing_since = {name: self._missing_since.get(name, now) for name in members}
        for name, member in members.items():
            since, deadline = self._missing_since[name], self.deadline_of(member)
            # A spot machine that is taken back loses its Node first, and is no failed boot.
            new = since <= deadline
            if now >= (deadline if new else since + seconds(self.pool.spec.boot_timeout)):
                yield member, new

    def condemn(self, member: PoolMachine, why: str, *, whole_image: bool = False) -> bool:
        """Whether that is news."""
        if member.machine.name in self.condemned:
            return False
        self.condemned.add(member.machine.name)
        count = max(self.status.failed_boots + 1, MAX_FAILED_BOOTS if whole_image else 0)
        self.status = replace(self.status, failed_boots=count, boot_failure=why)
        return True

    def welcome(self, member: PoolMachine, now: float) -> None:
        self.condemned.discard(member.machine.name)
        self._forgive_boots()
        if self._record(member.group).retry_at <= now:
            self._note(member.group, failures=0, retry_at=0, reason="", message="")

    def view(self, now: float) -> GpuPool:
        """The pool with its status as of now. Of the conditions, it has only Ready."""
        status = replace(self.status, conditions=(self.ready,) if self.ready else ())
        if self.groups is not None:
            members = self.members()
            records = tuple(self._counted(group, members, now) for group in self.groups)
            status = replace(
                status,
                groups=records,
                size=self.size,
                ready=sum(member.arrived for member in members),
                arriving=sum(record.arriving for record in records),
                kept=dict(sorted(self.kept.items())),
            )
        return replace(self.pool, status=status)

    def _counted(self, group: NodeGroup, members: Sequence[PoolMachine], now: float) -> GroupStatus:
        record, size = self._record(group.name), self.size_of(group)
        own = [member for member in members if member.group == group.name]
        booting = sum(not (m.arrived or m.machine.name in self.condemned) for m in own)
        return replace(
            record,
            zone=group.zone,
            size=size,
            labels=group.labels,
            taints=msgspec.convert(group.taints, tuple[PoolTaint, ...], from_attributes=True),
            arriving=booting + (size - len(own) if record.retry_at <= now else 0),
        )

    def _up(self, group: NodeGroup) -> list[Machine]:
        return [machine for machine in group.machines if self._is_up(machine)]

    def _is_up(self, machine: Machine) -> bool:
        return machine.state == "up" and machine.name not in self.removed

    def _size_in_cloud(self, group: NodeGroup) -> int:
        lagging = sum(m.name in self.removed and m.state != "deleting" for m in group.machines)
        return max(group.size - lagging, len(self._up(group)))

    def _forgive_boots(self) -> None:
        self.status = replace(self.status, failed_boots=0, boot_failure="")

    def _record(self, name: str) -> GroupStatus:
        return self._records.get(name) or GroupStatus(name=name)

    def _note(self, name: str, **changes: Any) -> None:
        self._records[name] = replace(self._record(name), **changes)
