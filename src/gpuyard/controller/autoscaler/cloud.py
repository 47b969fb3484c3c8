"""One pool's dealings with its cloud."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial

from msgspec.structs import replace

from gpuyard.api.meta import Condition, condition
from gpuyard.api.pool import READY, PoolSpec, Shape
from gpuyard.clouds.provider import Cause, CloudError, Failure, NodeGroups
from gpuyard.clouds.registry import open_node_groups
from gpuyard.controller.autoscaler.state import PoolMachine, PoolState
from gpuyard.controller.state.informers import Informers
from gpuyard.errors import GpuyardError
from gpuyard.runtime.workqueue import back_off

log = logging.getLogger(__name__)

_SETTLED_SECONDS = 30
# Until the last good read is this old, throttling and time-outs leave the pool ready.
_STALE_SECONDS = 120
_ADVERTISE_SECONDS = 300
# Until a node has been measured: a small disk, less what the image and kubelet keep.
_DISK_GIB, _DISK_SHARE = 100, 0.75
_KARPENTER_LABEL = "karpenter.sh/nodepool"


class CloudSync:
    """Calls are made one at a time, so that no read is older than a write that came before it."""

    def __init__(self, cluster: Informers, ledger: PoolState) -> None:
        self.ledger = ledger
        self._cluster = cluster
        self._lock = asyncio.Lock()
        self._opened: tuple[PoolSpec, NodeGroups] | None = None
        # By step: its failures in a row, and when it may be tried again.
        self._resting: dict[str, tuple[int, float]] = {}
        self._advertised: object = None
        self._advertised_at = self._read_at = self._good_read_at = 0.0

    async def attempt(self, step: str, run: Callable[[], Awaitable[None]]) -> None:
        """After a failure the step rests, however often the pool is looked at meanwhile."""
        failures, until = self._resting.get(step, (0, 0.0))
        if time.time() < until:
            return
        try:
            await run()
        except GpuyardError as error:
            log.warning("GpuPool %s: %s", self.ledger.pool.metadata.name, error)
            self._resting[step] = failures + 1, time.time() + back_off(failures + 2)
        else:
            self._resting.pop(step, None)

    def next_look(self) -> float:
        """Seconds until a read is due, or a step that failed may be tried again."""
        now = time.time()
        rests = {step: until - now for step, (_, until) in self._resting.items() if until > now}
        return min(({"read": self._next_read()} | rests).values())

    def _next_read(self) -> float:
        ledger = self.ledger
        if not self._opened:
            return _SETTLED_SECONDS
        machines = sum(len(group.machines) for group in ledger.groups or ())
        settled = machines == ledger.size == sum(member.arrived for member in ledger.members())
        every = _SETTLED_SECONDS if settled else self._opened[1].poll_seconds
        return self._read_at + every - time.time()

    async def read_if_due(self) -> None:
        ledger = self.ledger
        if self._opened and self._opened[0] == ledger.pool.spec and self._next_read() > 0:
            return
        try:
            async with self._lock:
                provider = await self._provider()
                self._read_at = time.time()
                if not ledger.status.shape:
                    shape = _with_disk(await provider.shape(), ledger.pool.spec)
                    ledger.status = replace(ledger.status, shape=shape)
                ledger.read(await provider.groups(), time.time())
                self._good_read_at = time.time()
        except GpuyardError as error:
            cause = error.cause if isinstance(error, CloudError) else Cause.OTHER
            if cause != Cause.BUSY or time.time() > self._good_read_at + _STALE_SECONDS:
                ledger.ready = condition(READY, False, cause, str(error))
            self._read_at = 0
            raise
        ledger.ready = self._standing()

    async def place_orders(self) -> None:
        async with self._lock:
            waiting = [name for name, order in self.ledger.orders.items() if not order.accepted_at]
            results = await asyncio.gather(*map(self._place, waiting), return_exceptions=True)
        for error in filter(None, results):
            raise error

    async def cancel_failed_orders(self) -> None:
        for group in self.ledger.groups or ():
            if failure := self.ledger.failure_of(group, time.time()):
                await self._back_off(group.name, failure)
                async with self._lock:
                    await (await self._provider()).cancel(group.name)

    async def remove(self, member: PoolMachine, is_unused: Callable[[], Awaitable[bool]]) -> bool:
        """Whether it was deleted. `is_unused` is asked last of all, after any wait for a turn."""
        async with self._lock:
            if not await is_unused():
                return False
            self.ledger.take_out(member, time.time())
            self._read_at = 0
            try:
                await (await self._provider()).remove(member.group, member.machine.name)
            except GpuyardError:
                self.ledger.removed.pop(member.machine.name, None)
                raise
        return True

    async def advertise(self, offers: Mapping[str, Mapping[str, int]]) -> None:
        news = self.ledger.pool.spec, offers
        if news != self._advertised or time.time() > self._advertised_at + _ADVERTISE_SECONDS:
            async with self._lock:
                await (await self._provider()).sync_autoscaler_tags(offers)
            self._advertised, self._advertised_at = news, time.time()

    async def _provider(self) -> NodeGroups:
        pool = self.ledger.pool
        if not self._opened or self._opened[0] != pool.spec:
            # An SDK takes a second or more to import.
            make = partial(open_node_groups, pool.metadata.name, pool.spec, self._cluster.client)
            self._opened = pool.spec, await asyncio.to_thread(make)
        return self._opened[1]

    async def _place(self, group: str) -> None:
        ledger, order = self.ledger, self.ledger.orders[group]
        try:
            await (await self._provider()).grow(group, order.size)
        except CloudError as error:
            self._read_at = 0
            if error.cause == Cause.BUSY:
                raise
            await self._back_off(group, Failure(error.cause, str(error)))
        else:
            order.accepted_at = time.time()
            await self._cluster.record(ledger.pool, "Growing", f"{group} grows to {order.size}.")

    async def _back_off(self, group: str, failure: Failure) -> None:
        if self.ledger.back_off(group, failure, time.time()):
            self._read_at = 0
            message = f"{group}: {failure.message}"
            await self._cluster.record(self.ledger.pool, failure.cause, message, warning=True)

    def _standing(self) -> Condition:
        ledger = self.ledger
        name, scaler = ledger.pool.metadata.name, ledger.pool.spec.scaler
        if not ledger.groups:
            message = f"The cloud has no group for it. Run `gpuyard pool create {name}`."
            return condition(READY, False, "NoGroups", message)
        owners = [
            f"{group.name} is scaled by {group.owner}" for group in ledger.groups if group.owner
        ]
        owners += [
            f"{node.metadata.name} is Karpenter's"
            for _, _, node in ledger.members()
            if node and _KARPENTER_LABEL in node.metadata.labels
        ]
        if owners and scaler == "gpuyard":
            message = f"{owners[0]}. Take it from that engine, or set the pool's scaler."
            return condition(READY, False, "OtherScaler", message)
        return condition(READY, True, "Scaled", f"Its scaler is {scaler}.")


def _with_disk(shape: Shape, spec: PoolSpec) -> Shape:
    disk = {"ephemeral-storage": int((spec.disk_gib or _DISK_GIB) * _DISK_SHARE) * 2**30}
    return replace(shape, allocatable=disk | shape.allocatable)
