"""Checks that a pool can be, and lists what is missing."""

import re
from functools import partial

from azure.mgmt.containerservice.models import ManagedCluster
from msgspec.structs import replace

from gpuyard.api.pool import PoolSpec
from gpuyard.clouds.aks import autoscaler, settings, sizes
from gpuyard.clouds.aks.agentpool import AgentPool, Properties, Reading
from gpuyard.clouds.aks.arm import Arm
from gpuyard.clouds.aks.pool import AksPool
from gpuyard.clouds.aks.provision import properties
from gpuyard.clouds.aks.provision.identity import Identity
from gpuyard.clouds.provider import Cause, CloudError, CreatePlan, Step
from gpuyard.errors import GpuyardError
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.objects import MetadataOnly


async def plan(gpu_pool: AksPool, client: Client) -> CreatePlan:
    name, spec, arm, pools = gpu_pool.name, gpu_pool.spec, gpu_pool.arm, gpu_pool.agent_pools
    properties.check(spec, arm.place)
    cluster = await arm.read_cluster()
    await _check_context(client, cluster)
    size = await sizes.describe(arm, cluster.location, spec.instance_type)
    if spec.adopt:
        found = {each: await pool.require() for each, pool in pools.items()}
        for each, seen in found.items():
            _check_adoptable(name, spec, each, seen.properties)
        steps: list[Step] = []
    else:
        [pool] = pools.values()
        seen, steps = await _plan_agent_pool(name, spec, arm, cluster, size, pool)
        found = {pool.name: seen}

    everything = [seen.properties for seen in found.values()]
    spot = any(each.get("scaleSetPriority") == "Spot" for each in everything)
    present = sum(m.state == "up" for seen in found.values() for m in seen.machines)
    notes = await _check_quota(arm, spec, size, present, spot=spot) + _notes(size, everything)
    subnets = [each[key] for each in everything for key in properties.SUBNETS if key in each]
    access, more = await Identity(arm, client).plan_create(cluster, subnets)
    return CreatePlan(
        spec=spec,
        shape=size.shape(min(settings.max_pods(each, cluster) for each in everything)),
        groups=tuple(settings.group(each, seen, size.region, spec) for each, seen in found.items()),
        # Whoever may not give out roles finds out before a machine is paid for.
        steps=(*access, *steps),
        notes=(*notes, *more),
    )


async def _check_context(client: Client, cluster: ManagedCluster) -> None:
    def plain(name: str) -> str:
        # The label has the nodes' resource group, cut and cleaned to fit a label.
        return re.sub(r"[^a-z0-9]", "", name.lower())[:45]

    label = f"{settings.AKS}/cluster"
    nodes = await client.list(kinds.NODE, MetadataOnly, labels=label)
    groups = {node.metadata.labels[label] for node in nodes}
    if groups and plain(cluster.node_resource_group) not in map(plain, groups):
        raise GpuyardError(
            f"The kubeconfig leads to another cluster than {cluster.name}: its nodes are in "
            f"{min(groups)}.",
            "Choose the right one with --context or --cluster.",
        )


async def _plan_agent_pool(
    name: str, spec: PoolSpec, arm: Arm, cluster: ManagedCluster, size: sizes.Size, pool: AgentPool
) -> tuple[Reading, list[Step]]:
    if spec.spot and not size.spot:
        raise GpuyardError(f"Azure has no spot machines of {size.name}.", "Leave out --spot.")
    zones = sizes.choose_zones(size, spec.zones)
    exact = replace(spec, instance_type=size.name, zones=zones if spec.zones else ())
    asked = properties.wanted(name, exact, arm.place)
    if seen := await pool.read():
        _check_same(name, pool.name, asked, seen)
        finish = Step(f"Finish the agent pool {pool.name}", partial(_finish, arm, pool, spec.min))
        return seen, [finish] if seen.state in ("Creating", "Failed", "Canceled") else []

    profiles = cluster.as_dict()["properties"].get("agentPoolProfiles", ())
    system: Properties = next((each for each in profiles if each.get("mode") == "System"), {})
    defaults = {key: system[key] for key in properties.SUBNETS if key in system}
    if zones:
        defaults["availabilityZones"] = list(zones)
    wanted_properties = properties.new(name, spec, defaults | asked)

    async def create() -> None:
        await arm.retry_while_busy(attempt)
        await pool.finish("create")

    async def attempt() -> None:
        # An earlier attempt may have arrived without its answer coming back.
        if seen := await pool.read():
            _check_same(name, pool.name, asked, seen)
        else:
            await pool.create(wanted_properties)

    where = f"zone{'s' * (len(zones) > 1)} {', '.join(zones)} of " if zones else ""
    title = f"Create the agent pool {pool.name} with {spec.min} x {size.name} in {where}"
    return Reading(wanted_properties, ()), [Step(title + size.region, create)]


async def _finish(arm: Arm, pool: AgentPool, count: int) -> None:
    async def repair() -> None:
        seen = await pool.settle()
        if seen and seen.failed:
            await pool.delete_machines(seen, seen.failed)
            seen = await pool.settle()
        if seen and (seen.failure or seen.size < count):
            await pool.update(seen, "repair", {"count": count})

    await arm.retry_while_busy(repair)
    await pool.finish("create")


def _check_same(name: str, agent_pool: str, asked: Properties, seen: Reading) -> None:
    now: Properties = {"scaleSetPriority": "Regular"} | seen.properties
    if now.get("tags", {}).get(settings.POOL_TAG) != name:
        raise GpuyardError(
            f"The cluster has an agent pool {agent_pool} that was not made for the pool {name}.",
            f"Choose another name, or use it with --adopt {agent_pool}.",
        )
    if seen.state == "Deleting":
        raise GpuyardError(
            f"The agent pool {agent_pool} is being deleted.", "Repeat this when it is gone."
        )
    for key, value in asked.items():
        # Upgrades move the version on.
        if key != "orchestratorVersion" and not _holds(now.get(key), value):
            raise GpuyardError(
                f"The agent pool {agent_pool} exists with {key} {now.get(key)}, not {value}.",
                f"Choose another name, or run `gpuyard pool delete {name}` first.",
            )


def _holds(now: object, asked: object) -> bool:
    """AKS adds entries of its own, and changes the case of IDs."""
    if isinstance(asked, dict):
        # It may leave out a nested part that has only defaults.
        flat = {key: value for key, value in asked.items() if not isinstance(value, dict)}
        return isinstance(now, dict) and flat.items() <= now.items()
    if isinstance(asked, list):
        return isinstance(now, list) and set(asked) <= set(now)
    return str(now).lower() == str(asked).lower()


def _check_adoptable(name: str, spec: PoolSpec, agent_pool: str, now: Properties) -> None:
    maker = now.get("tags", {}).get(settings.POOL_TAG, name)
    managed = now.get("gpuProfile", {}).get("nvidia", {}).get("managementMode") == "Managed"
    deallocates = "Deallocate" in (now.get("scaleDownMode"), now.get("scaleSetEvictionPolicy"))
    objections = {
        f"its machines are {now.get('vmSize')}, not {spec.instance_type}": not _holds(
            now.get("vmSize"), spec.instance_type
        ),
        f"it belongs to the pool {maker}": maker != name,
        "it is a system pool, which cannot be empty": now.get("mode") == "System",
        "it runs Windows": now.get("osType") == "Windows",
        "it is not a scale set": now.get("type") == "VirtualMachines",
        "AKS runs its own device plugin there (managementMode Managed)": managed,
        "it keeps deallocated machines, which would look like running ones": deallocates,
    }
    if reasons := [reason for reason, holds in objections.items() if holds]:
        raise GpuyardError(
            f"The agent pool {agent_pool} cannot be adopted: {', and '.join(reasons)}.",
            "Leave out --adopt to get a new one.",
        )
    if autoscaler.is_taken(now, spec):
        raise GpuyardError(
            f"AKS's cluster-autoscaler scales the agent pool {agent_pool}.",
            "Keep it with --scaler cluster-autoscaler, or turn it off with "
            "`az aks nodepool update --disable-cluster-autoscaler`.",
        )


async def _check_quota(
    arm: Arm, spec: PoolSpec, size: sizes.Size, present: int, *, spot: bool
) -> list[str]:
    if not (found := await sizes.headroom(arm, size, spot=spot)):
        return [f"Azure lists no quota for {size.family} in {size.region}."]
    room, quota = present + found[0], found[1]
    if room < (needed := max(spec.min, 1)):
        raise CloudError(
            Cause.QUOTA,
            f"The quota allows {room} of the {needed} machines needed: {quota}.",
            "Ask for more vCPUs under Quotas in the Azure portal.",
        )
    return [f"The quota allows {room} of {spec.max} machines: {quota}."] if room < spec.max else []


def _notes(size: sizes.Size, pools: list[Properties]) -> list[str]:
    notes = []
    if not sizes.model(size.name):
        notes.append(f"The GPU model of {size.name} is not known until its first node has come.")
    if not size.zones:
        notes.append(f"{size.name} has no zones in {size.region}.")
    for pool in pools:
        if pool.get("scaleSetPriority") == "Spot":
            notes.append(f"AKS taints spot nodes with {settings.SPOT}. Pods must tolerate that.")
        if pool.get("gpuProfile", {}).get("driver") == "None":
            notes.append("The nodes come with no driver. A GpuPolicy sets it: see docs/drivers.md.")
        if profile := pool.get("gpuInstanceProfile"):
            notes.append(f"AKS cuts these GPUs into {profile} at boot. Set a layout to match.")
    return list(dict.fromkeys(notes))
