"""Calls to one pool's cloud, made so that no failure of the provider reaches the caller's loop."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

from gpuyard.api.pool import PoolSpec
from gpuyard.clouds.calls import WRITE_CONNECT_SECONDS, WRITE_READ_SECONDS
from gpuyard.clouds.provider import Cause, CloudError, NodeGroups
from gpuyard.clouds.registry import open_node_groups
from gpuyard.errors import GpuyardError
from gpuyard.kube.client import Client
from gpuyard.kube.objects import GpuPool

log = logging.getLogger(__name__)

T = TypeVar("T")

# Longer than every provider's own deadline, so it expires only if that one has failed.
_DEADLINE_SECONDS = 180
_CANCELLATION_SECONDS = WRITE_CONNECT_SECONDS + WRITE_READ_SECONDS + 1


class CloudHung(CloudError):
    """A provider's call neither returned nor raised in time."""


class CloudClient:
    """Opens a pool's provider, and gives each call to it a deadline."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._opened: tuple[PoolSpec, NodeGroups] | None = None

    @property
    def poll_seconds(self) -> float:
        """The provider's interval between reads while machines come or go."""
        return self._opened[1].poll_seconds if self._opened else 0

    async def call(self, pool: GpuPool, operation: Callable[[NodeGroups], Awaitable[T]]) -> T:
        """Returns the result of `operation`. Every failure, a hang included, is a CloudError."""
        # In a task of its own, which can be left behind if it ignores its cancellation.
        task = asyncio.create_task(self._run(pool, operation))
        try:
            await asyncio.wait([task], timeout=_DEADLINE_SECONDS)
        finally:
            if hung := task.cancel():
                # A write that was already sent must end first: the Lease may be released next.
                await asyncio.wait([task], timeout=_CANCELLATION_SECONDS)
        if hung:
            raise CloudHung(Cause.BUSY, f"The cloud did not answer within {_DEADLINE_SECONDS} s.")
        if task.cancelled():
            raise _provider_bug(pool, asyncio.CancelledError())
        return task.result()

    async def _run(self, pool: GpuPool, operation: Callable[[NodeGroups], Awaitable[T]]) -> T:
        try:
            if not self._opened or self._opened[0] != pool.spec:
                # An SDK takes a second or more to import.
                arguments = pool.metadata.name, pool.spec, self._client
                self._opened = pool.spec, await asyncio.to_thread(open_node_groups, *arguments)
            return await operation(self._opened[1])
        except CloudError:
            raise
        except GpuyardError as error:
            raise CloudError(Cause.OTHER, error.message, error.next_step) from error
        except (Exception, SystemExit) as error:
            raise _provider_bug(pool, error) from error


def _provider_bug(pool: GpuPool, error: BaseException) -> CloudError:
    """Logs an unexpected error. Its text may hold a credential, so the result has only its type."""
    log.error("The provider of GpuPool %s failed", pool.metadata.name, exc_info=error)
    return CloudError(
        Cause.OTHER,
        f"The {pool.spec.provider} provider failed with an unexpected {type(error).__name__}.",
        "Report this with the controller's log.",
    )
