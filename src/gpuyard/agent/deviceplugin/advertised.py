"""Moves the device list that kubelet sees towards the desired list, without failing a pod.

The scheduler may already have counted on a free device for a pod that kubelet has not seen yet, and
kubelet fails such a pod for good if the device has gone. So a healthy device is withdrawn in one
of two ways:

- A free device is withdrawn only once a placeholder pod holds it. The placeholder comes through the
  scheduler and requests every free unit of the resource, so no other pod can be counting on them.
- A held device is first left out of the Node's allocatable count, and is withdrawn if its pod is
  still there afterwards. The scheduler then never sees it as free. That pod's request now hides one
  free device from the scheduler, and from placeholders too, so that device also goes this way.

A node at its pod limit has no room for a placeholder, and none for any other pod. Its free devices
go the second way. Under a topology policy, kubelet rejects a pod whose devices span NUMA nodes. The
free units then go to one placeholder for each NUMA node, and nothing leaves until all are admitted.

Until a device is withdrawn, nothing that would replace it on the same GPU or slice is advertised.
"""

import secrets
from collections import Counter
from collections.abc import Mapping, Sequence, Set

from msgspec import Struct

from gpuyard.api.gpunode import Withdrawal
from gpuyard.model.allocations import DeviceAllocation
from gpuyard.model.devices import Device
from gpuyard.runtime.clock import Clock

# A resource name and a device ID.
Key = tuple[str, str]

# The wait after a placeholder that got none of the devices that it was meant to get.
_RETRY_SECONDS = 1.0
# A withdrawal takes a few seconds. After this long with no progress, it is reported as blocked.
_OVERDUE_SECONDS = 30


class DeviceUsage(Struct, frozen=True, kw_only=True):
    """The devices that kubelet has given to pods, and the requests that the API server shows."""

    allocations: Sequence[DeviceAllocation]
    # The total requests of `user_pods` by resource: the node's pods other than placeholders.
    requested: Mapping[str, int]
    user_pods: Set[str]
    # Placeholder pods by the ID of their withdrawal.
    placeholders: Mapping[str, str]
    # Whether the scheduler can bind no further pod, and no pod is about to make room.
    at_pod_limit: bool = False
    # Whether kubelet's topology policy has rejected a placeholder.
    topology_rejected: bool = False


class _WithdrawalAttempt(Struct):
    """One request for a placeholder pod."""

    request: Withdrawal
    # The admitted placeholders that hold the free devices of other NUMA nodes.
    earlier: tuple[Withdrawal, ...] = ()
    # Whether the scheduler has bound the placeholder, and whether kubelet has admitted it.
    bound: bool = False
    admitted: bool = False


class AdvertisedDevices:
    """The device list that kubelet gets through ListAndWatch, and the withdrawals from it."""

    def __init__(self, clock: Clock) -> None:
        self.listed: dict[Key, Device] = {}
        # Listed, but no longer desired.
        self.leaving: set[Key] = set()
        # Listed, but left out of the Node's allocatable count.
        self.uncounted: set[Key] = set()
        # By UUID, for each desired device that is not listed yet, the pods that it waits for.
        self.deferred: dict[str, set[str]] = {}
        self._clock = clock
        self._attempts: dict[str, _WithdrawalAttempt] = {}
        self._not_before: dict[str, float] = {}
        # The UUIDs that were withdrawn, but that kubelet may still have.
        self._unconfirmed: set[str] = set()
        self._by_numa_node = False
        # When a device last left, or none had to.
        self._progress_at = 0.0

    @property
    def withdrawals(self) -> tuple[Withdrawal, ...]:
        return tuple(w for each in self._attempts.values() for w in (*each.earlier, each.request))

    @property
    def in_service(self) -> frozenset[str]:
        """The UUIDs that kubelet could still hand out."""
        return frozenset({device.uuid for device in self.listed.values()} | self._unconfirmed)

    def waiting_for(self) -> str:
        """Returns what keeps the list from being the desired one, or an empty string."""
        if pods := sorted({pod for pods in self.deferred.values() for pod in pods}):
            return f"The new devices are advertised once {', '.join(pods)} has ended."
        if self._attempts or self.leaving:
            return "Free devices are being withdrawn behind a placeholder pod."
        return "Kubelet has not said yet which devices are in use." if self.deferred else ""

    def overdue_withdrawal(self) -> str:
        """Returns a message if devices have been leaving for too long, or an empty string."""
        if not self.leaving or self._clock.monotonic() < self._progress_at + _OVERDUE_SECONDS:
            return ""
        return (
            f"The node still advertises {', '.join(sorted({name for name, _ in self.leaving}))} "
            "devices that it has to withdraw, because no placeholder pod has got them. That pod "
            "needs the controller and the scheduler: see `kubectl -n gpuyard-system get pods`."
        )

    def update(
        self,
        target: Sequence[Device],
        healthy_uuids: Set[str],
        usage: DeviceUsage | None,
        *,
        settled: bool,
        scheduler_may_lag: bool = False,
    ) -> None:
        """Takes a step towards `target`.

        `healthy_uuids` are those that exist and have no problem. `settled` says that kubelet and
        the Node have caught up with the last step. With no `usage`, no healthy device leaves.
        While the scheduler may lag behind the Node, placeholders stay and no held device leaves.
        """
        desired = {(device.resource, device.id): device for device in target}
        if settled:
            self._unconfirmed.clear()
        if scheduler_knows := settled and not scheduler_may_lag:
            self._attempts = {
                name: each for name, each in self._attempts.items() if not each.admitted
            }
        leaving = {key: device for key, device in self.listed.items() if key not in desired}
        gone = {key for key, d in leaving.items() if not d.healthy or d.uuid not in healthy_uuids}
        if usage:
            self._by_numa_node |= usage.topology_rejected
            gone |= self._safe_to_withdraw(leaving.keys() - gone, usage, scheduler_knows)
        self._unconfirmed |= {leaving.pop(key).uuid for key in gone}
        if gone or not self.leaving:
            self._progress_at = self._clock.monotonic()
        self.leaving = set(leaving)
        self.uncounted = self.uncounted & self.leaving
        self.listed = self._listable(desired, leaving, usage) | leaving
        if usage:
            self._request_placeholders(usage)

    def narrow_choice(self, free: Sequence[Device], size: int) -> Sequence[Device]:
        """Narrows kubelet's choice, so that leaving devices go to the placeholder and no other."""
        going = [device for device in free if (device.resource, device.id) in self.leaving]
        if not going:
            return free
        staying = [device for device in free if (device.resource, device.id) not in self.leaving]
        current = self._attempts.get(going[0].resource)
        if current and current.bound and not current.admitted and size == current.request.count:
            return [*going, *staying][:size]
        return staying if len(staying) >= size else [*staying, *going][:size]

    def is_placeholder(self, devices: Sequence[Device]) -> bool:
        """Returns whether this looks like a placeholder's request, which `limitOne` must spare."""
        current = self._attempts.get(devices[0].resource)
        return bool(current and not current.admitted and current.request.count == len(devices))

    def _safe_to_withdraw(self, leaving: set[Key], usage: DeviceUsage, settled: bool) -> set[Key]:
        """Returns those of the `leaving` devices that can now be withdrawn safely."""
        holders = {(holder.resource, holder.id): holder.pod for holder in usage.allocations}
        free = leaving - holders.keys()
        # Free devices go first. Until then the Node must count every device, or the scheduler
        # could have bound a pod for a device that no placeholder can reach.
        open_to_pods = {
            name for name in {name for name, _ in free} if self._may_get_pods(name, usage)
        }
        hidden = {
            key
            for key in leaving
            if key[0] not in open_to_pods and (key in free or holders[key] in usage.user_pods)
        }
        safe = hidden & self.uncounted if settled else set()
        self.uncounted = hidden
        for resource, each in list(self._attempts.items()):
            placeholder = usage.placeholders.get(each.request.id)
            each.bound = placeholder is not None
            if each.bound and not each.admitted and placeholder in holders.values():
                parts = (*each.earlier, each.request)
                if self._by_numa_node and (more := self._next_request(resource, usage, parts)):
                    self._attempts[resource] = _WithdrawalAttempt(more, earlier=parts)
                    continue
                pods = {usage.placeholders.get(part.id) for part in parts}
                # If one of them has ended, the scheduler may have given its units to another pod.
                complete = pods <= set(holders.values())
                held = {key for key in leaving - free if complete and holders[key] in pods}
                each.admitted = True
                safe |= held
                self._not_before[resource] = 0 if held else self._clock.monotonic() + _RETRY_SECONDS
        return safe

    def _free_units(self, resource: str, usage: DeviceUsage) -> int:
        """Returns the number of units that the scheduler takes to be free."""
        healthy = sum(d.healthy for d in self.listed.values() if d.resource == resource)
        return healthy - usage.requested.get(resource, 0)

    def _may_get_pods(self, resource: str, usage: DeviceUsage) -> bool:
        """Returns whether a pod that holds nothing yet could be on its way to this resource."""
        held = {
            h.id for h in usage.allocations if h.resource == resource and h.pod in usage.user_pods
        }
        arriving = len(held) != usage.requested.get(resource, 0)
        current = self._attempts.get(resource)
        if usage.at_pod_limit:
            return arriving or bool(current and (current.bound or current.earlier))
        return arriving or current is not None or self._free_units(resource, usage) > 0

    def _listable(
        self, desired: dict[Key, Device], leaving: dict[Key, Device], usage: DeviceUsage | None
    ) -> dict[Key, Device]:
        """Returns the desired devices that may be listed now.

        Time-slicing replicas may be listed beside other such replicas of their GPU or slice. Any
        other device waits until the earlier use of its GPU or slice has ended. So a new fraction
        never takes memory that a leaving device could still give to a pod.
        """
        # Each resource has its own stream, so kubelet could get a new device before a withdrawal.
        earlier = {uuid: [(False, "")] for uuid in self._unconfirmed}
        for device in leaving.values():
            earlier.setdefault(device.uuid, []).append((device.is_time_sliced, ""))
        for holder in usage.allocations if usage else ():
            if (holder.resource, holder.id) not in desired and not holder.is_placeholder:
                time_sliced = holder.is_replica and not holder.limit_mib
                earlier.setdefault(holder.uuid, []).append((time_sliced, holder.pod))
        self.deferred = {}
        listable = {}
        for key, device in desired.items():
            uses = earlier.get(device.uuid, ())
            clashes = {pod for shared, pod in uses if not (shared and device.is_time_sliced)}
            if key in self.listed or (usage and not clashes):
                listable[key] = device
            else:
                self.deferred[device.uuid] = clashes - {""}
        return listable

    def _request_placeholders(self, usage: DeviceUsage) -> None:
        parts = {
            usage.placeholders.get(part.id)
            for each in self._attempts.values()
            for part in each.earlier
        }
        held = {(each.resource, each.id) for each in usage.allocations if each.pod not in parts}
        needed = {resource for resource, _ in self.leaving - held}
        for resource in needed | self._attempts.keys():
            current = self._attempts.get(resource)
            if current and (current.bound or current.admitted):
                continue
            earlier = current.earlier if current else ()
            request = self._next_request(resource, usage, earlier)
            paused = self._clock.monotonic() < self._not_before.get(resource, 0)
            if resource not in needed or not request or paused or usage.at_pod_limit:
                self._attempts.pop(resource, None)
            elif not current or current.request.count != request.count:
                self._attempts[resource] = _WithdrawalAttempt(request, earlier)

    def _next_request(
        self, resource: str, usage: DeviceUsage, earlier: Sequence[Withdrawal]
    ) -> Withdrawal | None:
        """Returns the request for the free units that `earlier` leaves, or None if it leaves none.

        By NUMA node, the fullest goes first: kubelet can take so many devices from no other.
        """
        count = self._free_units(resource, usage) - sum(each.count for each in earlier)
        if self._by_numa_node:
            held = {holder.id for holder in usage.allocations if holder.resource == resource}
            free = Counter(
                device.numa_node
                for device in self.listed.values()
                if device.resource == resource and device.healthy and device.id not in held
            )
            count = min(count, max(free.values(), default=count))
        if count < 1:
            return None
        return Withdrawal(resource=resource, count=count, id=secrets.token_hex(6))
