"""The Provider for AKS."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

from gpuyard.api.pool import PoolSpec, Shape
from gpuyard.clouds.aks import creation, settings, sizes
from gpuyard.clouds.aks.agentpool import AgentPool, Reading
from gpuyard.clouds.aks.arm import Arm, Missing, busy
from gpuyard.clouds.aks.identity import Identity
from gpuyard.clouds.limits import spread
from gpuyard.clouds.provider import Cause, CloudError, CreatePlan, NodeGroup, Step
from gpuyard.errors import UsageError
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.errors import NotFound
from gpuyard.kube.objects import GpuPool


class AksProvider:
    def __init__(self, name: str, spec: PoolSpec, client: Client) -> None:
        if spec.aks is None:
            raise UsageError(
                f"The pool {name} does not say which AKS cluster it is in.",
                "Give --cluster, --resource-group and --subscription.",
            )
        self._name, self._spec, self._client = name, spec, client
        self._arm = Arm(spec.aks)
        own = (settings.agent_pool_name(name),)
        self._pools = {each: AgentPool(self._arm, each) for each in spec.adopt or own}
        self._region = ""
        # The agent pools whose `count` may still include machines that we deleted.
        self._shrunk: set[str] = set()
        self.poll_seconds = self._arm.poll_seconds

    async def plan_create(self) -> CreatePlan:
        return await creation.plan(self._name, self._spec, self._arm, self._client, self._pools)

    async def plan_delete(self) -> Sequence[Step]:
        steps = []
        for name, seen in (await self._read()).items():
            pool = self._pools[name]
            if not self._spec.adopt:
                title = f"Delete the agent pool {name} and its {len(seen.machines)} machines"
                steps.append(Step(title, pool.delete))
            elif settings.released(seen.properties):
                title = f"Take gpuyard's autoscaler settings off the agent pool {name}"
                steps.append(Step(title, partial(self._release, pool)))
        if await self._is_last():
            steps += await Identity(self._arm, self._client).plan_delete()
        return steps

    async def shape(self) -> Shape:
        cluster = await self._arm.read_cluster()
        size = await sizes.describe(self._arm, cluster.location, self._spec.instance_type)
        pools = [seen.properties for seen in (await self._read()).values()]
        return size.shape(min(creation.max_pods(each, cluster) for each in pools or [{}]))

    async def groups(self) -> Sequence[NodeGroup]:
        found = await self._read()
        if found and not self._region:
            self._region = (await self._arm.read_cluster()).location
        for name in self._shrunk & found.keys():
            await self._lower_count(name, found[name])
        return [settings.group(*each, self._region, self._spec) for each in found.items()]

    async def grow(self, group: str, size: int) -> None:
        pool, seen = await self._scalable(group)
        if seen.size < size:
            self._shrunk.discard(group)
            await pool.update(seen, "grow", settings.released(seen.properties) | {"count": size})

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
            await pool.update(seen, "cancel the order of", settings.released(seen.properties))

    async def sync_autoscaler_tags(self, offers: Mapping[str, Mapping[str, int]]) -> None:
        spec, found, crowded = self._spec, await self._read(), ""
        for index, (name, seen) in enumerate(found.items()):
            now, present = seen.properties, len(seen.machines)
            if spec.scaler == "gpuyard":
                changes = settings.released(now)
            else:
                low, high = (spread(n, len(found))[index] for n in (spec.min, spec.max))
                crowded = name if present > high else crowded
                limits = (low, max(high, present))
                changes = settings.autoscaled(now, *limits, spec.idle_timeout, offers.get(name))
            if any(now.get(key) != value for key, value in changes.items()):
                count = changes.get("minCount") or 0
                await self._pools[name].update(seen, "update", changes | {"count": count})
        if crowded:
            raise busy(
                f"lower the maximum of the agent pool {crowded} yet",
                "it has more machines than that, and AKS would choose which to delete",
            )

    async def _read(self) -> dict[str, Reading]:
        """Leaves out an agent pool that somebody else made under the name that ours would have."""
        found = {name: await pool.read() for name, pool in self._pools.items()}
        return {name: seen for name, seen in found.items() if seen and self._is_ours(seen)}

    def _is_ours(self, seen: Reading) -> bool:
        tag = seen.properties.get("tags", {}).get(settings.POOL_TAG)
        return bool(self._spec.adopt) or tag == self._name

    async def _scalable(self, group: str) -> tuple[AgentPool, Reading]:
        pool = self._pools.get(group)
        if not pool or not self._is_ours(seen := await pool.require()):
            raise CloudError(Cause.OTHER, f"The pool {self._name} has no agent pool {group}.")
        if settings.is_taken(seen.properties, self._spec):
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
                await self._pools[name].update(seen, "correct the count of", {})
            self._shrunk.discard(name)

    async def _release(self, pool: AgentPool) -> None:
        async def attempt() -> None:
            if (seen := await pool.settle()) and (changes := settings.released(seen.properties)):
                await pool.update(seen, "update", changes)

        await self._arm.retry_while_busy(attempt)
        await pool.finish("update")

    async def _is_last(self) -> bool:
        """Whether no other pool needs the controller's identity."""
        with suppress(NotFound):
            for each in await self._client.list(kinds.GPU_POOL, GpuPool):
                if each.spec.aks and each.metadata.name != self._name:
                    return False
        with suppress(Missing):
            tags = await self._arm.call(
                "list the agent pools",
                lambda: [e.tags or {} for e in self._arm.aks.agent_pools.list(*self._arm.cluster)],
            )
            return all(each.get(settings.POOL_TAG, self._name) == self._name for each in tags)
        return True
