"""Implements NodeGroups for AKS."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from gpuyard.api.pool import PoolSpec, Shape
from gpuyard.clouds.aks import autoscaler, settings, sizes
from gpuyard.clouds.aks.agentpool import AgentPool, Reading
from gpuyard.clouds.aks.arm import busy
from gpuyard.clouds.aks.pool import AksPool
from gpuyard.clouds.limits import spread
from gpuyard.clouds.provider import (
    Cause,
    CloudError,
    NodeGroup,
    NodeGroups,
)
from gpuyard.kube.client import Client


class AksNodeGroups(NodeGroups):
    def __init__(self, name: str, spec: PoolSpec, client: Client) -> None:
        self._pool = AksPool(name, spec)
        self._region = ""
        # The agent pools whose `count` may still include machines that gpuyard has deleted.
        self._shrunk: set[str] = set()
        self.poll_seconds = self._pool.arm.poll_seconds

    async def shape(self) -> Shape:
        cluster = await self._pool.arm.read_cluster()
        size = await sizes.describe(self._pool.arm, cluster.location, self._pool.spec.instance_type)
        pools = [seen.properties for seen in (await self._pool.read()).values()]
        return size.shape(min(settings.max_pods(each, cluster) for each in pools or [{}]))

    async def groups(self) -> Sequence[NodeGroup]:
        found = await self._pool.read()
        if found and not self._region:
            self._region = (await self._pool.arm.read_cluster()).location
        for name in self._shrunk & found.keys():
            await self._lower_count(name, found[name])
        return [settings.group(*each, self._region, self._pool.spec) for each in found.items()]

    async def grow(self, group: str, size: int) -> None:
        pool, seen = await self._scalable(group)
        if seen.size < size:
            self._shrunk.discard(group)
            await pool.update(seen, "grow", autoscaler.released(seen.properties) | {"count": size})

    async def remove(self, group: str, machine: str) -> None:
        pool, seen = await self._scalable(group)
        if any(each.name == machine and each.state != "deleting" for each in seen.machines):
            # Noted first, since a deletion whose answer is lost may still have been accepted.
            self._shrunk.add(group)
            await pool.delete_machines(seen, [machine])

    async def cancel(self, group: str) -> None:
        pool, seen = await self._scalable(group)
        if not seen.failed and seen.size <= len(seen.machines):
            return
        if seen.state == "Scaling":
            # Short of machines, AKS can stay in this state for hours and take no other order.
            await pool.abort()
            seen = await pool.require()
        if seen.failed:
            self._shrunk.add(group)
            await pool.delete_machines(seen, seen.failed)
        else:
            await pool.update(seen, "cancel the order of", autoscaler.released(seen.properties))

    async def sync_autoscaler_tags(self, offers: Mapping[str, Mapping[str, int]]) -> None:
        spec, found, crowded = self._pool.spec, await self._pool.read(), ""
        for index, (name, seen) in enumerate(found.items()):
            now, present = seen.properties, len(seen.machines)
            if spec.scaler == "gpuyard":
                changes = autoscaler.released(now)
            else:
                low, high = (spread(n, len(found))[index] for n in (spec.min, spec.max))
                crowded = name if present > high else crowded
                limits = (low, max(high, present))
                changes = autoscaler.autoscaled(now, *limits, spec.idle_timeout, offers.get(name))
            if any(now.get(key) != value for key, value in changes.items()):
                count = changes.get("minCount") or 0
                await self._pool.agent_pools[name].update(
                    seen, "update", changes | {"count": count}
                )
        if crowded:
            raise busy(
                f"lower the maximum of the agent pool {crowded} yet",
                "it has more machines than that, and AKS would choose which to delete",
            )

    async def _scalable(self, group: str) -> tuple[AgentPool, Reading]:
        pool = self._pool.agent_pools.get(group)
        if not pool or not self._pool.owns(seen := await pool.require()):
            raise CloudError(Cause.OTHER, f"The pool {self._pool.name} has no agent pool {group}.")
        if autoscaler.is_taken(seen.properties, self._pool.spec):
            raise CloudError(
                Cause.OTHER,
                f"AKS's cluster-autoscaler scales the agent pool {group}.",
                "Turn it off with `az aks nodepool update --disable-cluster-autoscaler`.",
            )
        if seen.properties.get("powerState", {}).get("code") == "Stopped":
            raise CloudError(
                Cause.OTHER, f"The agent pool {group} is stopped.", "Run `az aks nodepool start`."
            )
        return pool, seen

    async def _lower_count(self, name: str, seen: Reading) -> None:
        """It may not have dropped with the deletion, and AKS would one day fill it again."""
        if not seen.settled:
            return
        now = seen.properties
        # `size` ignores the excess and any other write corrects it, so this may fail.
        with suppress(CloudError):
            stale = seen.state == "Succeeded" and now.get("count", 0) > len(seen.machines)
            if stale and not now.get("enableAutoScaling"):
                await self._pool.agent_pools[name].update(seen, "correct the count of", {})
            self._shrunk.discard(name)
