"""Reads and writes one pool's groups in the simulated cloud, for scaling and for provisioning."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import msgspec

from gpuyard.api.pool import PoolSpec, Shape
from gpuyard.api.providers import sandbox as cloud
from gpuyard.api.providers.sandbox import InstanceGroup, Region
from gpuyard.clouds.calls import begin_write
from gpuyard.clouds.provider import (
    Cause,
    CloudError,
    Failure,
    Machine,
    NodeGroup,
    cause_of,
)
from gpuyard.errors import UsageError
from gpuyard.kube.client import Client, retry_on_conflict
from gpuyard.kube.errors import Conflict, Forbidden, KubeError, NotFound
from gpuyard.kube.kinds import CONFIG_MAP
from gpuyard.model import catalog
from gpuyard.model.pods import Taint
from gpuyard.runtime.polling import poll_until

_TYPE = re.compile(r"([-a-z0-9]+):([1-9]|1[0-6])")
_TIMEOUT_SECONDS = 120
_SHORTAGES = {"stock-out": Cause.STOCK_OUT, "quota": Cause.QUOTA}


class SandboxPool:
    """One GpuPool's instance groups, each of which is stored in a ConfigMap."""

    def __init__(self, name: str, spec: PoolSpec, client: Client) -> None:
        self.name = name
        self.spec = spec
        self._client = client

    async def shape(self) -> Shape:
        region = await self.region()
        found = _TYPE.fullmatch(self.spec.instance_type)
        if not found:
            raise UsageError(
                f"The sandbox's cloud has no type {self.spec.instance_type!r} with NVIDIA GPUs.",
                "Write MODEL:COUNT with 1 to 16 GPUs of one model, such as l4:1.",
            )
        gpu = catalog.card(found[1]).gpu
        assert gpu
        return Shape(
            gpus=int(found[2]),
            product=gpu.name,
            gpu_memory_mib=gpu.memory_bytes >> 20,
            allocatable=region.allocatable,
        )

    async def region(self) -> Region:
        async with _cloud_errors():
            try:
                return cloud.region_of(await self._get(cloud.REGION))
            except (NotFound, Forbidden) as error:
                raise CloudError(
                    Cause.OTHER,
                    "This cluster is not a gpuyard sandbox: it shows no simulated cloud.",
                    "Use another provider, or run the command through `gpuyard sandbox exec`.",
                ) from error

    async def all_groups(self) -> dict[str, InstanceGroup]:
        async with _cloud_errors():
            found = await self._client.list(
                CONFIG_MAP, dict, namespace=cloud.NAMESPACE, labels=cloud.GROUP_MARK
            )
            return {each["metadata"]["name"]: cloud.group_of(each) for each in found}

    async def own_groups(self) -> dict[str, InstanceGroup]:
        """Return the pool's groups by name, in the order of the spec's `adopt` or `zones`."""
        groups, zones = await self.all_groups(), self.spec.zones
        if self.spec.adopt:
            return {name: groups[name] for name in self.spec.adopt if name in groups}
        ours = [(name, group) for name, group in groups.items() if group.pool == self.name]
        return dict(sorted(ours, key=lambda each: (*zones, each[1].zone).index(each[1].zone)))

    async def _get(self, name: str) -> Any:
        return await self._client.get(CONFIG_MAP, name, dict, namespace=cloud.NAMESPACE)

    async def create_group(self, name: str, group: InstanceGroup) -> None:
        async with _cloud_errors():
            with suppress(Conflict):
                await self._client.create(cloud.new_group(name, group))

    async def delete_group(self, name: str) -> None:
        """Delete a group, and wait until its machines are gone."""

        async def gone() -> bool:
            return not await self._client.get_or_none(
                CONFIG_MAP, name, dict, namespace=cloud.NAMESPACE
            )

        async with _cloud_errors():
            await self._client.delete(CONFIG_MAP, name, namespace=cloud.NAMESPACE)
            await poll_until(gone, timeout=None)

    async def update_group(
        self, name: str, change: Callable[[InstanceGroup], InstanceGroup]
    ) -> None:
        """Apply `change` to a group, and repeat that if the cloud has written to it meanwhile."""

        async def attempt() -> None:
            stored = await self._get(name)
            old = cloud.group_of(stored)
            if (new := change(old)) != old:
                begin_write()
                patch = cloud.update(stored, new)
                await self._client.patch(CONFIG_MAP, name, patch, namespace=cloud.NAMESPACE)

        async with _cloud_errors():
            await retry_on_conflict(attempt)


@asynccontextmanager
async def _cloud_errors() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            yield
    except TimeoutError:
        raise CloudError(
            Cause.BUSY,
            f"The sandbox's cloud did not finish within {_TIMEOUT_SECONDS} s.",
            "See logs/cloud.log in the sandbox's directory.",
        ) from None
    except (msgspec.DecodeError, KeyError) as error:
        raise CloudError(
            Cause.OTHER,
            f"A ConfigMap in {cloud.NAMESPACE} cannot be read: {error}.",
            "Undo the edit that was made to it.",
        ) from error
    except KubeError as error:
        raise CloudError(cause_of(error), error.message, error.next_step) from error


def to_node_group(name: str, group: InstanceGroup) -> NodeGroup:
    failures = [
        Failure(Cause.OTHER, each.error) for each in group.instances if each.state == "failed"
    ]
    if group.shortage and sum(each.state == "up" for each in group.instances) < group.size:
        message = f"Zone {group.zone} gives no {group.gpus} machine: simulated {group.shortage}."
        failures.append(Failure(_SHORTAGES[group.shortage], message))
    return NodeGroup(
        name=name,
        zone=group.zone,
        size=group.size,
        machines=tuple(
            Machine(
                name=each.name, provider_id=each.provider_id, state=each.state, created=each.created
            )
            for each in group.instances
        ),
        labels=group.labels,
        taints=tuple(Taint(each.key, each.value, each.effect) for each in group.taints),
        failure=next(iter(failures), None),
        owner=group.owner,
    )
