"""Pools in a sandbox's simulated cloud, whose machines are real sandbox nodes."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from gpuyard.api import names
from gpuyard.api.pool import PoolSpec, PoolTaint, Shape
from gpuyard.api.providers import sandbox as cloud
from gpuyard.api.providers.sandbox import InstanceGroup, Region
from gpuyard.clouds.calls import begin_write
from gpuyard.clouds.limits import spread
from gpuyard.clouds.provider import (
    Cause,
    CloudError,
    CreatePlan,
    Failure,
    Machine,
    NodeGroup,
    Step,
    cause_of,
)
from gpuyard.errors import GpuyardError, UsageError
from gpuyard.kube.client import Client
from gpuyard.kube.errors import Conflict, Forbidden, KubeError, NotFound
from gpuyard.kube.kinds import CONFIG_MAP
from gpuyard.model import catalog
from gpuyard.model.pods import Taint

_TYPE = re.compile(r"([-a-z0-9]+):([1-9]|1[0-6])")
_ZONE = re.compile(r"[a-z0-9]([-a-z0-9]{0,28}[a-z0-9])?")
_DEFAULT_ZONE = "local"
_SECONDS = 120
_SHORTAGES = {"stock-out": Cause.STOCK_OUT, "quota": Cause.QUOTA}


class SandboxProvider:
    poll_seconds = 1.0

    def __init__(self, name: str, spec: PoolSpec, client: Client) -> None:
        self._name = name
        self._spec = spec
        self._client = client

    async def plan_create(self) -> CreatePlan:
        shape, existing = await self.shape(), await self._all()
        if self._spec.adopt:
            groups = {name: self._adoptable(name, existing) for name in self._spec.adopt}
        else:
            groups = self._design(await self._region())
            self._check_against(existing, groups)
        steps = [
            Step(
                f"Create the group {name} in zone {group.zone}", partial(self._create, name, group)
            )
            for name, group in groups.items()
            if name not in existing
        ]
        notes = []
        if self._spec.spot or self._spec.disk_gib:
            notes.append(
                "A sandbox has no spot machines and no disks, so it ignores both settings."
            )
        if self._spec.scaler != "gpuyard":
            notes.append("No cluster-autoscaler knows this cloud, so nothing will scale the pool.")
        return CreatePlan(
            spec=self._spec,
            shape=shape,
            groups=tuple(_view(name, existing.get(name, new)) for name, new in groups.items()),
            steps=tuple(steps),
            notes=tuple(notes),
        )

    async def plan_delete(self) -> Sequence[Step]:
        steps = []
        for name, group in (await self._ours()).items():
            if not self._spec.adopt:
                title = f"Delete the group {name} and its machines"
                steps.append(Step(title, partial(self._delete, name)))
            elif group.offer:
                unmark = partial(self._change, name, partial(replace, offer={}))
                steps.append(Step(f"Take gpuyard's marks off the group {name}", unmark))
        return steps

    async def shape(self) -> Shape:
        region = await self._region()
        found = _TYPE.fullmatch(self._spec.instance_type)
        if not found:
            raise UsageError(
                f"The sandbox's cloud has no type {self._spec.instance_type!r} with NVIDIA GPUs.",
                "Write MODEL:COUNT with 1 to 16 cards of one model, such as l4:1.",
            )
        gpu = catalog.card(found[1]).gpu
        assert gpu
        return Shape(
            gpus=int(found[2]),
            product=gpu.name,
            gpu_memory_mib=gpu.memory_bytes >> 20,
            allocatable=region.allocatable,
        )

    async def groups(self) -> Sequence[NodeGroup]:
        return [_view(name, group) for name, group in (await self._ours()).items()]

    async def grow(self, group: str, size: int) -> None:
        def grown(old: InstanceGroup) -> InstanceGroup:
            if size > max(old.max, old.size):
                raise CloudError(
                    Cause.OTHER, f"The group {group} is limited to {old.max} machines."
                )
            return replace(old, size=max(old.size, size))

        await self._change(group, grown)

    async def remove(self, group: str, machine: str) -> None:
        await self._change(group, lambda old: _without(old, {machine}))

    async def cancel(self, group: str) -> None:
        def cancelled(old: InstanceGroup) -> InstanceGroup:
            new = _without(old, {it.name for it in old.instances if it.state == "failed"})
            return replace(new, size=sum(it.state == "up" for it in new.instances), shortage="")

        await self._change(group, cancelled)

    async def sync_autoscaler_tags(self, offers: Mapping[str, Mapping[str, int]]) -> None:
        groups = await self._ours()
        for index, name in enumerate(groups):
            offer = dict(offers.get(name, groups[name].offer))
            await self._change(
                name, partial(replace, offer=offer, **self._limits(index, len(groups)))
            )

    def _limits(self, index: int, groups: int) -> dict[str, int]:
        spec = self._spec
        if spec.scaler == "gpuyard":
            return {"min": 0, "max": spec.max}
        return {"min": spread(spec.min, groups)[index], "max": spread(spec.max, groups)[index]}

    def _design(self, region: Region) -> dict[str, InstanceGroup]:
        spec, groups = self._spec, {}
        zones = dict.fromkeys(spec.zones or [_DEFAULT_ZONE])
        for zone, size in zip(zones, spread(spec.min, len(zones)), strict=True):
            if not _ZONE.fullmatch(zone):
                raise UsageError(
                    f"{zone!r} cannot name a zone.",
                    "Use up to 30 lower-case letters, digits and inner hyphens.",
                )
            labels = {
                names.POOL_LABEL: self._name,
                "node.kubernetes.io/instance-type": spec.instance_type.replace(":", ".x"),
                "topology.kubernetes.io/zone": zone,
            }
            name = f"{self._name}-{zone}" if spec.zones else self._name
            group = InstanceGroup(
                gpus=spec.instance_type,
                zone=zone,
                max=spec.max,
                size=size,
                labels=spec.labels | region.labels | labels,
                taints=(*spec.taints, PoolTaint(key=names.STARTUP_TAINT)),
                pool=self._name,
            )
            groups[name.replace(".", "-")] = group
        return groups

    def _check_against(
        self, existing: Mapping[str, InstanceGroup], wanted: Mapping[str, InstanceGroup]
    ) -> None:
        for name, old in existing.items():
            new = wanted.get(name)
            if new and old.pool != self._name:
                raise GpuyardError(
                    f"A group {name} exists, and was not made for this pool.",
                    "Choose another name for the pool, or adopt the group.",
                )
            if old.pool == self._name and not (
                new and (old.labels, old.taints) == (new.labels, new.taints)
            ):
                raise GpuyardError(
                    f"The pool's group {name} exists with another type, zone, label or taint.",
                    "Choose another name for the pool, or delete the pool first.",
                )

    def _adoptable(self, name: str, existing: Mapping[str, InstanceGroup]) -> InstanceGroup:
        if not (group := existing.get(name)):
            known = ", ".join(existing) or "none"
            raise GpuyardError(f"There is no group {name} to adopt.", f"The groups: {known}.")
        if group.pool not in ("", self._name):
            raise GpuyardError(
                f"The group {name} belongs to the pool {group.pool}.", "Adopt another group."
            )
        if group.gpus != self._spec.instance_type:
            raise GpuyardError(
                f"The group {name} has {group.gpus}, not {self._spec.instance_type}.",
                "Give the pool the group's type.",
            )
        return group

    async def _region(self) -> Region:
        async with _calling():
            try:
                return cloud.region_of(await self._get(cloud.REGION))
            except (NotFound, Forbidden) as error:
                raise CloudError(
                    Cause.OTHER,
                    "This cluster is not a gpuyard sandbox: it shows no simulated cloud.",
                    "Use another provider, or run the command through `gpuyard sandbox exec`.",
                ) from error

    async def _all(self) -> dict[str, InstanceGroup]:
        async with _calling():
            found = await self._client.list(
                CONFIG_MAP, dict, namespace=cloud.NAMESPACE, labels=cloud.GROUP_MARK
            )
            return {each["metadata"]["name"]: cloud.group_of(each) for each in found}

    async def _ours(self) -> dict[str, InstanceGroup]:
        groups, zones = await self._all(), self._spec.zones
        if self._spec.adopt:
            return {name: groups[name] for name in self._spec.adopt if name in groups}
        ours = [(name, group) for name, group in groups.items() if group.pool == self._name]
        return dict(sorted(ours, key=lambda it: (*zones, it[1].zone).index(it[1].zone)))

    async def _get(self, name: str) -> Any:
        return await self._client.get(CONFIG_MAP, name, dict, namespace=cloud.NAMESPACE)

    async def _create(self, name: str, group: InstanceGroup) -> None:
        async with _calling():
            with suppress(Conflict):
                await self._client.create(cloud.new_group(name, group))

    async def _delete(self, name: str) -> None:
        async with _calling():
            await self._client.delete(CONFIG_MAP, name, namespace=cloud.NAMESPACE)
            with suppress(NotFound):
                while await self._get(name):
                    await asyncio.sleep(0.2)

    async def _change(self, name: str, change: Callable[[InstanceGroup], InstanceGroup]) -> None:
        async with _calling():
            while True:
                stored = await self._get(name)
                old = cloud.group_of(stored)
                with suppress(Conflict):  # The cloud wrote meanwhile.
                    if (new := change(old)) != old:
                        begin_write()
                        patch = cloud.update(stored, new)
                        await self._client.patch(CONFIG_MAP, name, patch, namespace=cloud.NAMESPACE)
                    return


@asynccontextmanager
async def _calling() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(_SECONDS):
            yield
    except TimeoutError:
        raise CloudError(
            Cause.BUSY,
            f"The sandbox's cloud did not finish within {_SECONDS} s.",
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


def _without(group: InstanceGroup, machines: set[str]) -> InstanceGroup:
    doomed = [it for it in group.instances if it.name in machines and it.state != "deleting"]
    instances = (replace(it, state="deleting") if it in doomed else it for it in group.instances)
    return replace(group, size=max(0, group.size - len(doomed)), instances=tuple(instances))


def _view(name: str, group: InstanceGroup) -> NodeGroup:
    failures = [Failure(Cause.OTHER, it.error) for it in group.instances if it.state == "failed"]
    if group.shortage and sum(it.state == "up" for it in group.instances) < group.size:
        message = f"Zone {group.zone} gives no {group.gpus} machine: simulated {group.shortage}."
        failures.append(Failure(_SHORTAGES[group.shortage], message))
    return NodeGroup(
        name=name,
        zone=group.zone,
        size=group.size,
        machines=tuple(
            Machine(name=it.name, provider_id=it.provider_id, state=it.state, created=it.created)
            for it in group.instances
        ),
        labels=group.labels,
        taints=tuple(Taint(it.key, it.value, it.effect) for it in group.taints),
        failure=next(iter(failures), None),
        owner=group.owner,
    )
