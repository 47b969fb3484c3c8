"""The Provider."""

import time
from collections.abc import Mapping, Sequence

from gpuyard.api.pool import PoolSpec, Shape
from gpuyard.clouds.eks import autoscaler
from gpuyard.clouds.eks.pool import EksPool
from gpuyard.clouds.provider import NodeGroup, NodeGroups
from gpuyard.kube.client import Client

_AUTOSCALER_SECONDS = 60


class EksNodeGroups(NodeGroups):
    poll_seconds = 5.0

    def __init__(self, name: str, spec: PoolSpec, client: Client) -> None:
        self._pool = EksPool(name, spec)
        self._client = client
        self._autoscalers: list[autoscaler.Autoscaler] = []
        self._autoscalers_expire_at = 0.0

    async def shape(self) -> Shape:
        return await self._pool.aws.call(lambda: self._pool.instance_type.shape)

    async def groups(self) -> Sequence[NodeGroup]:
        groups = await self._pool.aws.call(self._pool.read)
        # Listing every Deployment is dear, so it is done often only while it is likely to matter.
        if time.monotonic() > self._autoscalers_expire_at or any(
            map(self._pool.is_discoverable, groups)
        ):
            self._autoscalers = await autoscaler.list_running(self._client)
            self._autoscalers_expire_at = time.monotonic() + _AUTOSCALER_SECONDS
        return [
            await self._pool.aws.call(self._pool.to_node_group, each, self._autoscalers)
            for each in groups
        ]

    async def grow(self, group: str, size: int) -> None:
        await self._pool.aws.call(self._pool.grow, group, size)

    async def remove(self, group: str, machine: str) -> None:
        await self._pool.aws.call(self._pool.remove, group, machine)

    async def cancel(self, group: str) -> None:
        await self._pool.aws.call(self._pool.cancel, group)

    async def sync_autoscaler_tags(self, devices: Mapping[str, Mapping[str, int]]) -> None:
        # First, since EKS refuses new limits for as long as it updates a group.
        await self._pool.aws.call(self._pool.lift_protection)
        await self._pool.aws.call(self._pool.sync_autoscaler_tags, devices)
