"""Pools on OpenShift on AWS: a MachineSet for each zone, driven through the cluster's own API."""

from collections.abc import Mapping, Sequence

from gpuyard.api.pool import PoolSpec, Shape
from gpuyard.clouds.limits import spread
from gpuyard.clouds.openshift import api, autoscaler, sizing
from gpuyard.clouds.openshift.groups import group_of, is_unfilled
from gpuyard.clouds.openshift.instances import shape_of
from gpuyard.clouds.openshift.objects import MachineAutoscaler, MachineSet
from gpuyard.clouds.provider import NodeGroup, NodeGroups
from gpuyard.kube import kinds
from gpuyard.kube.client import Client


class OpenShiftNodeGroups(NodeGroups):
    """Implements Provider."""

    poll_seconds = 2.0

    def __init__(self, name: str, spec: PoolSpec, client: Client) -> None:
        self._name = name
        self._spec = spec
        self._client = client

    async def shape(self) -> Shape:
        return shape_of(self._spec.instance_type)

    async def groups(self) -> Sequence[NodeGroup]:
        with api.cloud_errors():
            return [
                group_of(each, await api.machines_of(self._client, each), self._owner(each, found))
                for each, found in await self._sets()
            ]

    async def grow(self, group: str, size: int) -> None:
        with api.cloud_errors():
            await sizing.grow(self._client, group, size)

    async def remove(self, group: str, machine: str) -> None:
        with api.cloud_errors():
            await sizing.shrink(self._client, group, lambda each: each.name == machine)

    async def cancel(self, group: str) -> None:
        with api.cloud_errors():
            await sizing.shrink(self._client, group, is_unfilled, unmade=True)

    async def sync_autoscaler_tags(self, offers: Mapping[str, Mapping[str, int]]) -> None:
        client, spec = self._client, self._spec
        with api.cloud_errors():
            sets = await self._sets()
            theirs = spec.scaler == "cluster-autoscaler"
            limits = spread(spec.min, len(sets)), spread(spec.max if theirs else 0, len(sets))
            for (each, found), least, most in zip(sets, *limits, strict=True):
                # First, so that cluster-autoscaler never sees the set with EC2's own count.
                offer = offers.get(each.name) if theirs else None
                if offer is not None and (patch := autoscaler.capacity_patch(each, offer)):
                    await api.change(client, kinds.MACHINE_SET, each.metadata, patch)
                await autoscaler.set_limits(client, self._name, each, found, least, most)

    async def _sets(self) -> list[tuple[MachineSet, MachineAutoscaler | None]]:
        """In the order of --adopt or of --zone, and otherwise by zone."""
        sets = await api.every(self._client, kinds.MACHINE_SET, MachineSet)
        autoscalers = await api.every(self._client, kinds.MACHINE_AUTOSCALER, MachineAutoscaler)
        if adopt := self._spec.adopt:
            mine = sorted(
                (it for it in sets if it.name in adopt), key=lambda it: adopt.index(it.name)
            )
        else:
            zones = self._spec.zones
            mine = [each for each in sets if each.made_for == self._name]
            mine.sort(key=lambda it: ((*zones, it.zone).index(it.zone), it.zone))
        return [(each, autoscaler.of(each, autoscalers)) for each in mine]

    def _owner(self, machine_set: MachineSet, found: MachineAutoscaler | None) -> str:
        if machine_set.mirrored:
            return "Cluster API (its status.authoritativeAPI)"
        return autoscaler.sign(machine_set, found) if self._spec.scaler == "gpuyard" else ""
