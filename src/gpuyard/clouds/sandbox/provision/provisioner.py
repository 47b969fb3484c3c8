"""Implements PoolProvisioner for a sandbox's simulated cloud."""

import re
from collections.abc import Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from gpuyard.api import names
from gpuyard.api.pool import PoolSpec, PoolTaint
from gpuyard.api.providers.sandbox import InstanceGroup, Region
from gpuyard.clouds.limits import spread
from gpuyard.clouds.provider import (
    CreatePlan,
    PoolProvisioner,
    Step,
)
from gpuyard.clouds.sandbox.pool import SandboxPool, to_node_group
from gpuyard.errors import GpuyardError, UsageError
from gpuyard.kube.client import Client

_ZONE = re.compile(r"[a-z0-9]([-a-z0-9]{0,28}[a-z0-9])?")
_DEFAULT_ZONE = "local"


class SandboxProvisioner(PoolProvisioner):
    """Plans the creation and deletion of a pool's groups in the simulated cloud."""

    def __init__(self, name: str, spec: PoolSpec, client: Client) -> None:
        self._pool = SandboxPool(name, spec, client)

    async def plan_create(self) -> CreatePlan:
        shape, existing = await self._pool.shape(), await self._pool.all_groups()
        if self._pool.spec.adopt:
            groups = {name: self._adoptable(name, existing) for name in self._pool.spec.adopt}
        else:
            groups = self._new_groups(await self._pool.region())
            self._check_existing(existing, groups)
        steps = [
            Step(
                f"Create the group {name} in zone {group.zone}",
                partial(self._pool.create_group, name, group),
            )
            for name, group in groups.items()
            if name not in existing
        ]
        notes = []
        if self._pool.spec.spot or self._pool.spec.disk_gib:
            notes.append(
                "A sandbox has no spot machines and no disks, so it ignores both settings."
            )
        if self._pool.spec.scaler != "gpuyard":
            notes.append("No cluster-autoscaler knows this cloud, so nothing will scale the pool.")
        return CreatePlan(
            spec=self._pool.spec,
            shape=shape,
            groups=tuple(
                to_node_group(name, existing.get(name, new)) for name, new in groups.items()
            ),
            steps=tuple(steps),
            notes=tuple(notes),
        )

    async def plan_delete(self) -> Sequence[Step]:
        steps = []
        for name, group in (await self._pool.own_groups()).items():
            if not self._pool.spec.adopt:
                title = f"Delete the group {name} and its machines"
                steps.append(Step(title, partial(self._pool.delete_group, name)))
            elif group.offer:
                unmark = partial(self._pool.update_group, name, partial(replace, offer={}))
                steps.append(Step(f"Take gpuyard's settings off the group {name}", unmark))
        return steps

    def _new_groups(self, region: Region) -> dict[str, InstanceGroup]:
        spec, groups = self._pool.spec, {}
        zones = dict.fromkeys(spec.zones or [_DEFAULT_ZONE])
        for zone, size in zip(zones, spread(spec.min, len(zones)), strict=True):
            if not _ZONE.fullmatch(zone):
                raise UsageError(
                    f"{zone!r} cannot name a zone.",
                    "Use up to 30 lower-case letters, digits and inner hyphens.",
                )
            labels = {
                names.POOL_LABEL: self._pool.name,
                "node.kubernetes.io/instance-type": spec.instance_type.replace(":", ".x"),
                "topology.kubernetes.io/zone": zone,
            }
            name = f"{self._pool.name}-{zone}" if spec.zones else self._pool.name
            group = InstanceGroup(
                gpus=spec.instance_type,
                zone=zone,
                max=spec.max,
                size=size,
                labels=spec.labels | region.labels | labels,
                taints=(*spec.taints, PoolTaint(key=names.STARTUP_TAINT)),
                pool=self._pool.name,
            )
            groups[name.replace(".", "-")] = group
        return groups

    def _check_existing(
        self, existing: Mapping[str, InstanceGroup], wanted: Mapping[str, InstanceGroup]
    ) -> None:
        for name, old in existing.items():
            new = wanted.get(name)
            if new and old.pool != self._pool.name:
                raise GpuyardError(
                    f"A group {name} exists, and was not made for this pool.",
                    "Choose another name for the pool, or adopt the group.",
                )
            if old.pool == self._pool.name and not (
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
        if group.pool not in ("", self._pool.name):
            raise GpuyardError(
                f"The group {name} belongs to the pool {group.pool}.", "Adopt another group."
            )
        if group.gpus != self._pool.spec.instance_type:
            raise GpuyardError(
                f"The group {name} has {group.gpus}, not {self._pool.spec.instance_type}.",
                "Give the pool the group's type.",
            )
        return group
