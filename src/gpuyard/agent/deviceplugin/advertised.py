"""Moves kubelet's devices towards the wanted offer without failing a pod.

The scheduler may already have promised a free device to a pod that kubelet has not seen yet, and
kubelet fails such a pod for good if the device has gone. So a healthy device leaves in one of two
ways:

- A free one only once a placeholder pod holds it. The placeholder comes through the scheduler and
  takes all that is free of its resource, so nothing else can have been promised those units.
- A held one after the Node has stopped counting it, if its pod is still there by then. The
  scheduler then never sees it as free, and no later pod lands on it. That pod's request now hides
  a free device from the scheduler, and from placeholders too, so such a one leaves this way also.

Until it has left, a device keeps out whatever would replace it on the same GPU or slice.
"""

import secrets
import time
from collections.abc import Mapping, Sequence, Set

from msgspec import Struct

from gpuyard.api.gpunode import Withdrawal
from gpuyard.model.allocations import DeviceAllocation
from gpuyard.model.devices import Device

Key = tuple[str, str]

# After a placeholder that got none of the devices that it was for.
_PAUSE_SECONDS = 1.0


class DeviceUsage(Struct, frozen=True, kw_only=True):
    """What the node's pods have, by kubelet, and what they ask for, by the API server."""

    holders: Sequence[DeviceAllocation]
    # Requests by resource, of the pods that are bound here and are no placeholders.
    requested: Mapping[str, int]
    workloads: Set[str]
    # Pods by the ID of their withdrawal.
    placeholders: Mapping[str, str]


class _WithdrawalAttempt(Struct):
    request: Withdrawal
    bound: bool = False
    spent: bool = False


class AdvertisedDevices:
    """The devices that kubelet is told of."""

    def __init__(self) -> None:
        self.served: dict[Key, Device] = {}
        # Served, and no longer wanted.
        self.leaving: set[Key] = set()
        # Served, and left out of the Node's count.
        self.uncounted: set[Key] = set()
        # Wanted, and kept out by the pods that are listed.
        self.kept_out: dict[str, set[str]] = {}
        self._rounds: dict[str, _WithdrawalAttempt] = {}
        self._not_before: dict[str, float] = {}
        self._unconfirmed: set[str] = set()

    @property
    def withdrawals(self) -> tuple[Withdrawal, ...]:
        return tuple(each.request for each in self._rounds.values())

    @property
    def in_service(self) -> set[str]:
        """The UUIDs that kubelet could still hand out."""
        return {device.uuid for device in self.served.values()} | self._unconfirmed

    def update(
        self,
        target: Sequence[Device],
        sound: Set[str],
        demand: DeviceUsage | None,
        *,
        settled: bool,
    ) -> None:
        """Take a step towards `target`.

        `sound` are the UUIDs that exist and have no problem. `settled` says that kubelet and the
        Node have caught up with the last step. With no `demand`, no healthy device leaves.
        """
        wanted = {(device.resource, device.id): device for device in target}
        if settled:
            self._unconfirmed.clear()
            self._rounds = {name: each for name, each in self._rounds.items() if not each.spent}
        leaving = {key: device for key, device in self.served.items() if key not in wanted}
        gone = {key for key, d in leaving.items() if not d.healthy or d.uuid not in sound}
        if demand:
            gone |= self._release(leaving.keys() - gone, demand, settled)
        self._unconfirmed |= {leaving.pop(key).uuid for key in gone}
        self.leaving = set(leaving)
        self.uncounted = self.uncounted & self.leaving
        self.served = self._admissible(wanted, leaving, demand) | leaving
        if demand:
            self._ask_for_placeholders(demand)

    def steer(self, free: Sequence[Device], size: int) -> Sequence[Device]:
        """Narrow kubelet's choice: what is leaving goes to the placeholder, and to no one else."""
        going = [device for device in free if (device.resource, device.id) in self.leaving]
        if not going:
            return free
        staying = [device for device in free if (device.resource, device.id) not in self.leaving]
        current = self._rounds.get(going[0].resource)
        if current and current.bound and not current.spent and size == current.request.count:
            return [*going, *staying][:size]
        return staying if len(staying) >= size else [*staying, *going][:size]

    def is_placeholder(self, devices: Sequence[Device]) -> bool:
        """Whether this looks like a placeholder's request, which no limit on replicas may fail."""
        current = self._rounds.get(devices[0].resource)
        return bool(current and not current.spent and current.request.count == len(devices))

    def _release(self, leaving: set[Key], demand: DeviceUsage, settled: bool) -> set[Key]:
        holders = {(holder.resource, holder.id): holder.pod for holder in demand.holders}
        free = leaving - holders.keys()
        # Free devices go first. Until then the scheduler must count all, or it may already have
        # promised one that no placeholder can reach.
        open_to_pods = {name for name in {name for name, _ in free} if self._is_open(name, demand)}
        covered = {
            key
            for key in leaving
            if key[0] not in open_to_pods and (key in free or holders[key] in demand.workloads)
        }
        released = covered & self.uncounted if settled else set()
        self.uncounted = covered
        for resource, each in self._rounds.items():
            placeholder = demand.placeholders.get(each.request.id)
            each.bound = placeholder is not None
            if each.bound and not each.spent and placeholder in holders.values():
                caught = {key for key in leaving if holders.get(key) == placeholder}
                each.spent = True
                released |= caught
                self._not_before[resource] = 0 if caught else time.monotonic() + _PAUSE_SECONDS
        return released

    def _room(self, resource: str, demand: DeviceUsage) -> int:
        """The units that the scheduler takes to be free."""
        healthy = sum(d.healthy for d in self.served.values() if d.resource == resource)
        return healthy - demand.requested.get(resource, 0)

    def _is_open(self, resource: str, demand: DeviceUsage) -> bool:
        """Whether a pod that holds nothing yet could be on its way to this resource."""
        held = {
            h.id for h in demand.holders if h.resource == resource and h.pod in demand.workloads
        }
        arriving = len(held) != demand.requested.get(resource, 0)
        return arriving or resource in self._rounds or self._room(resource, demand) > 0

    def _admissible(
        self, wanted: dict[Key, Device], leaving: dict[Key, Device], demand: DeviceUsage | None
    ) -> dict[Key, Device]:
        """Replicas may join replicas. Nothing else may join another use of its GPU or slice."""
        earlier: dict[str, list[tuple[bool, str]]] = {}
        for device in leaving.values():
            earlier.setdefault(device.uuid, []).append((device.sharing is not None, ""))
        for holder in demand.holders if demand else ():
            if (holder.resource, holder.id) not in wanted and not holder.is_placeholder:
                earlier.setdefault(holder.uuid, []).append((holder.shares, holder.pod))
        self.kept_out = {}
        admitted = {}
        for key, device in wanted.items():
            uses = earlier.get(device.uuid, ())
            clashes = {pod for shared, pod in uses if not (shared and device.sharing)}
            if key in self.served or (demand and not clashes):
                admitted[key] = device
            else:
                self.kept_out[device.uuid] = clashes - {""}
        return admitted

    def _ask_for_placeholders(self, demand: DeviceUsage) -> None:
        held = {(holder.resource, holder.id) for holder in demand.holders}
        needed = {resource for resource, _ in self.leaving - held}
        for resource in needed | self._rounds.keys():
            current = self._rounds.get(resource)
            if current and (current.bound or current.spent):
                continue
            free = self._room(resource, demand)
            paused = time.monotonic() < self._not_before.get(resource, 0)
            if resource not in needed or free < 1 or paused:
                self._rounds.pop(resource, None)
            elif not current or current.request.count != free:
                request = Withdrawal(resource=resource, count=free, id=secrets.token_hex(6))
                self._rounds[resource] = _WithdrawalAttempt(request)
