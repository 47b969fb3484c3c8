"""Leader election on a Lease. It never compares two machines' clocks."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec

from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.errors import Conflict, KubeError, NotFound
from gpuyard.kube.objects import Lease

log = logging.getLogger(__name__)


class LeaderElector:
    """`identity` must be no other living process's. A restart under the same one leads at once.

    A leader renews five times in `seconds`. When it cannot, it stops after two thirds of them,
    and a standby waits for all of them. `trouble` says why the last try got no answer.
    """

    def __init__(
        self, client: Client, namespace: str, name: str, identity: str, *, seconds: int = 15
    ) -> None:
        self.trouble = f"The Lease {name} has not been read yet."
        self._client = client
        self._namespace = namespace
        self._name = name
        self._identity = identity
        self._seconds = seconds
        self._seen = Lease()
        self._seen_at = 0.0

    async def run(self, lead: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Runs `lead` during each term. When cancelled, it ends `lead`, then frees the Lease."""
        try:
            while True:
                if until := await self._claim():
                    log.info("Leading as %s", self._identity)
                    await self._serve_term(lead, until)
                    log.warning("Lost the Lease %s. Standing by.", self._name)
                await asyncio.sleep(self._seconds / 15)
        finally:
            await self._release()

    async def _serve_term(
        self, lead: Callable[[], Coroutine[Any, Any, None]], until: float
    ) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout_at(until) as term, asyncio.TaskGroup() as tasks:
                work = tasks.create_task(lead())
                while self._is_ours():
                    await asyncio.sleep(self._seconds / (15 if self.trouble else 5))
                    if renewed := await self._claim():
                        term.reschedule(renewed)
                work.cancel()

    def _is_ours(self) -> bool:
        return self._seen.spec.holder_identity == self._identity

    async def _claim(self) -> float | None:
        """Takes or renews the Lease if it may, and returns until when it is safe to lead."""
        # Counted from before the write, while a standby counts from after it.
        started = _now()
        held, trouble = False, ""
        try:
            async with asyncio.timeout(self._seconds / 3):
                held = await self._take()
        except Conflict:
            pass
        except KubeError as error:
            trouble = error.message
        except TimeoutError:
            trouble = f"Cannot reach the Lease {self._name}: the API server did not answer in time."
        if trouble and trouble != self.trouble:
            log.warning("%s Trying again.", trouble)
        self.trouble = trouble
        return started + self._seconds * 2 / 3 if held else None

    async def _take(self) -> bool:
        # The holder of a deleted Lease does not know yet, so what we saw last still counts.
        exists = await self._look()
        old = self._seen.spec
        expired = _now() > self._seen_at + old.lease_duration_seconds
        if old.holder_identity and not (self._is_ours() or expired):
            return False
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": self._seconds,
            "renewTime": now,
        }
        if not self._is_ours():
            spec |= {"acquireTime": now, "leaseTransitions": old.lease_transitions + exists}
        if exists:
            await self._write(spec)
        else:
            head = {"apiVersion": kinds.LEASE.api_version, "kind": kinds.LEASE.kind}
            metadata = {"name": self._name, "namespace": self._namespace}
            await self._client.create({**head, "metadata": metadata, "spec": spec})
        self._seen = msgspec.convert({"spec": spec}, Lease)
        return True

    async def _look(self) -> bool:
        try:
            lease = await self._client.get(
                kinds.LEASE, self._name, Lease, namespace=self._namespace
            )
        except NotFound:
            return False
        if lease.spec != self._seen.spec:
            self._seen_at = _now()
        self._seen = lease
        return True

    async def _write(self, spec: dict[str, Any]) -> None:
        """Raises Conflict if another has written since we looked."""
        patch = {
            "metadata": {"resourceVersion": self._seen.metadata.resource_version},
            "spec": spec,
        }
        await self._client.patch(kinds.LEASE, self._name, patch, namespace=self._namespace)

    async def _release(self) -> None:
        # If this fails, the Lease runs out.
        with suppress(KubeError, TimeoutError):
            async with asyncio.timeout(self._seconds / 5):
                if await self._look() and self._is_ours():
                    await self._write({"holderIdentity": None})


def _now() -> float:
    return asyncio.get_running_loop().time()
