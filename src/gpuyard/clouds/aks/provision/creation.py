"""Plans `gpuyard pool create` on AKS."""

import re
from functools import partial

from azure.mgmt.containerservice.models import ManagedCluster
from msgspec.structs import replace

from gpuyard.api.pool import PoolSpec
from gpuyard.clouds.aks import autoscaler, settings, sizes
from gpuyard.clouds.aks.agentpool import AgentPool, AgentPoolState, Properties
from gpuyard.clouds.aks.arm import Arm
from gpuyard.clouds.aks.pool import AksPool
from gpuyard.clouds.aks.provision import properties
from gpuyard.clouds.aks.provision.identity import ControllerIdentity
from gpuyard.clouds.provider import Cause, CloudError, CreatePlan, Step
from gpuyard.errors import GpuyardError
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.objects import MetadataOnly


async def plan(pool: AksPool, client: Client) -> CreatePlan:
    """Check the spec against Azure, and plan what is missing of the identity and the agent pool."""
    name, spec, arm, agent_pools = pool.name, pool.spec, pool.arm, pool.agent_pools
    properties.check(spec, arm.config)
    cluster = await arm.read_cluster()
    await _check_context(client, cluster)
    size = await sizes.describe(arm, cluster.location, spec.instance_type)
    if spec.adopt:
        found = {each: await agent_pool.require() for each, agent_pool in agent_pools.items()}
        for each, observed in found.items():
            _check_adoptable(name, spec, each, observed.properties)
        steps: list[Step] = []
    else:
        [agent_pool] = agent_pools.values()
        observed, steps = await _plan_agent_pool(name, spec, arm, cluster, size, agent_pool)
        found = {agent_pool.name: observed}

    all_properties = [observed.properties for observed in found.values()]
    spot = any(each.get("scaleSetPriority") == "Spot" for each in all_properties)
    present = sum(m.state == "up" for observed in found.values() for m in observed.machines)
    notes = await _check_quota(arm, spec, size, present, spot=spot) + _notes(size, all_properties)
    subnets = [each[key] for each in all_properties for key in properties.SUBNETS if key in each]
    identity_steps, identity_notes = await ControllerIdentity(arm, client).plan_create(
        cluster, subnets
    )
    return CreatePlan(
        spec=spec,
        shape=size.shape(min(settings.max_pods(each, cluster) for each in all_properties)),
        groups=tuple(
            settings.to_node_group(each, observed, size.region, spec)
            for each, observed in found.items()
        ),
        # Roles come first, so that a user who may not assign them fails before machines cost money.
        steps=(*identity_steps, *steps),
        notes=(*notes, *identity_notes),
    )


async def _check_context(client: Client, cluster: ManagedCluster) -> None:
    """Raise if the kubeconfig's cluster has the nodes of another AKS cluster."""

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
    name: str,
    spec: PoolSpec,
    arm: Arm,
    cluster: ManagedCluster,
    size: sizes.VmSize,
    agent_pool: AgentPool,
) -> tuple[AgentPoolState, list[Step]]:
    """Return the agent pool as it is or will be, and the steps that are left to create it."""
    if spec.spot and not size.spot:
        raise GpuyardError(f"Azure has no spot machines of {size.name}.", "Leave out --spot.")
    zones = sizes.choose_zones(size, spec.zones)
    exact = replace(spec, instance_type=size.name, zones=zones if spec.zones else ())
    asked = properties.requested(name, exact, arm.config)
    if observed := await agent_pool.read():
        _check_same(name, agent_pool.name, asked, observed)
        step = Step(
            f"Finish the agent pool {agent_pool.name}", partial(_repair, arm, agent_pool, spec.min)
        )
        return observed, [step] if observed.state in ("Creating", "Failed", "Canceled") else []

    profiles = cluster.as_dict()["properties"].get("agentPoolProfiles", ())
    system: Properties = next((each for each in profiles if each.get("mode") == "System"), {})
    defaults = {key: system[key] for key in properties.SUBNETS if key in system}
    if zones:
        defaults["availabilityZones"] = list(zones)
    wanted_properties = properties.for_new_agent_pool(name, spec, defaults | asked)

    async def create() -> None:
        await arm.retry_while_busy(attempt)
        await agent_pool.wait_for_success("create")

    async def attempt() -> None:
        # An earlier attempt may have arrived without its answer coming back.
        if observed := await agent_pool.read():
            _check_same(name, agent_pool.name, asked, observed)
        else:
            await agent_pool.create(wanted_properties)

    where = f"zone{'s' * (len(zones) > 1)} {', '.join(zones)} of " if zones else ""
    title = f"Create the agent pool {agent_pool.name} with {spec.min} x {size.name} in {where}"
    return AgentPoolState(wanted_properties, ()), [Step(title + size.region, create)]


async def _repair(arm: Arm, agent_pool: AgentPool, count: int) -> None:
    """Finish an agent pool whose creation was interrupted or has failed."""

    async def repair() -> None:
        observed = await agent_pool.wait_until_settled()
        if observed and observed.failed:
            await agent_pool.delete_machines(observed, observed.failed)
            observed = await agent_pool.wait_until_settled()
        if observed and (observed.failure or observed.size < count):
            await agent_pool.update(observed, "repair", {"count": count})

    await arm.retry_while_busy(repair)
    await agent_pool.wait_for_success("create")


def _check_same(name: str, agent_pool: str, asked: Properties, observed: AgentPoolState) -> None:
    current: Properties = {"scaleSetPriority": "Regular"} | observed.properties
    if current.get("tags", {}).get(settings.POOL_TAG) != name:
        raise GpuyardError(
            f"The cluster has an agent pool {agent_pool} that was not made for the pool {name}.",
            f"Choose another name, or use it with --adopt {agent_pool}.",
        )
    if observed.state == "Deleting":
        raise GpuyardError(
            f"The agent pool {agent_pool} is being deleted.", "Repeat this when it is gone."
        )
    for key, value in asked.items():
        # An upgrade may have changed the version since.
        if key != "orchestratorVersion" and not _matches(current.get(key), value):
            raise GpuyardError(
                f"The agent pool {agent_pool} exists with {key} {current.get(key)}, not {value}.",
                f"Choose another name, or run `gpuyard pool delete {name}` first.",
            )


def _matches(current: object, asked: object) -> bool:
    """Whether a property has the value asked for. AKS adds entries, and changes the case of IDs."""
    if isinstance(asked, dict):
        # AKS may leave out a nested part that has only defaults.
        flat = {key: value for key, value in asked.items() if not isinstance(value, dict)}
        return isinstance(current, dict) and flat.items() <= current.items()
    if isinstance(asked, list):
        return isinstance(current, list) and set(asked) <= set(current)
    return str(current).lower() == str(asked).lower()


def _check_adoptable(name: str, spec: PoolSpec, agent_pool: str, current: Properties) -> None:
    owner = current.get("tags", {}).get(settings.POOL_TAG, name)
    managed = current.get("gpuProfile", {}).get("nvidia", {}).get("managementMode") == "Managed"
    deallocates = "Deallocate" in (
        current.get("scaleDownMode"),
        current.get("scaleSetEvictionPolicy"),
    )
    objections = {
        f"its machines are {current.get('vmSize')}, not {spec.instance_type}": not _matches(
            current.get("vmSize"), spec.instance_type
        ),
        f"it belongs to the pool {owner}": owner != name,
        "it is a system pool, which cannot be empty": current.get("mode") == "System",
        "it runs Windows": current.get("osType") == "Windows",
        "it is not a scale set": current.get("type") == "VirtualMachines",
        "AKS runs its own device plugin there (managementMode Managed)": managed,
        "it keeps deallocated machines, which would look like running ones": deallocates,
    }
    if reasons := [reason for reason, holds in objections.items() if holds]:
        raise GpuyardError(
            f"The agent pool {agent_pool} cannot be adopted: {', and '.join(reasons)}.",
            "Leave out --adopt to get a new one.",
        )
    if autoscaler.has_foreign_autoscaler(current, spec):
        raise GpuyardError(
            f"AKS's cluster-autoscaler scales the agent pool {agent_pool}.",
            "Keep it with --scaler cluster-autoscaler, or turn it off with "
            "`az aks nodepool update --disable-cluster-autoscaler`.",
        )


async def _check_quota(
    arm: Arm, spec: PoolSpec, size: sizes.VmSize, present: int, *, spot: bool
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


def _notes(size: sizes.VmSize, pools: list[Properties]) -> list[str]:
    notes = []
    if not sizes.model(size.name):
        notes.append(f"The GPU model of {size.name} is not known until its first node has joined.")
    if not size.zones:
        notes.append(f"{size.name} has no zones in {size.region}.")
    for pool in pools:
        if pool.get("scaleSetPriority") == "Spot":
            notes.append(f"AKS taints spot nodes with {settings.SPOT}. Pods must tolerate that.")
        if pool.get("gpuProfile", {}).get("driver") == "None":
            notes.append("The nodes come with no driver. A GpuPolicy sets it: see docs/drivers.md.")
        if profile := pool.get("gpuInstanceProfile"):
            notes.append(
                f"AKS partitions these GPUs into {profile} at boot. Set a layout to match."
            )
    return list(dict.fromkeys(notes))
