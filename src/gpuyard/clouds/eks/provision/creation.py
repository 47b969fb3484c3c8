"""What `pool create` has left to do."""

import json
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gpuyard.api import names
from gpuyard.clouds.eks import autoscaler, nodegroups, tags
from gpuyard.clouds.eks.autoscaler import Autoscaler
from gpuyard.clouds.eks.nodegroups import ManagedNodeGroup
from gpuyard.clouds.eks.pool import EksPool
from gpuyard.clouds.eks.provision import autoscaler_advice, cluster, identity
from gpuyard.clouds.eks.provision.adoption import plan_adoption
from gpuyard.clouds.eks.provision.cluster import Address
from gpuyard.clouds.eks.provision.new_groups import plan_groups
from gpuyard.clouds.provider import CreatePlan, NodeGroup, Step
from gpuyard.kube.client import Client

if TYPE_CHECKING:
    from mypy_boto3_eks.type_defs import ClusterTypeDef


async def plan(fleet: EksPool, client: Client) -> CreatePlan:
    described = await cluster.behind(client, fleet.aws, fleet.cluster)
    address = Address.of(described)
    made = await fleet.aws.call(_groups, fleet, described, await autoscaler.running(client))
    steps, notes = made.steps, made.notes
    advice = autoscaler_advice.advice(address) if fleet.spec.scaler == "cluster-autoscaler" else ()

    controller = identity.Identity(fleet.aws, address, client)
    if role := await controller.foreign_role():
        notes += (f"The controller already has the role {role}, which stays as it is.",)
        policy = json.dumps(identity.controller_policy(address), indent=2)
        advice += ((f"IAM policy that {role} needs", policy),)
    else:
        steps = (
            *await fleet.aws.call(controller.plan_create),
            *steps,
            *await controller.plan_restart(),
        )
    spec = replace(made.spec, eks=replace(fleet.eks, region=address.region))
    return replace(made, spec=spec, steps=steps, notes=notes, advice=advice)


def _groups(
    fleet: EksPool, described: "ClusterTypeDef", autoscalers: Sequence[Autoscaler]
) -> CreatePlan:
    existing = fleet.read()
    plan_them = plan_adoption if fleet.spec.adopt else partial(plan_groups, described=described)
    made = plan_them(fleet, existing, [_view(fleet, each, autoscalers) for each in existing])
    # With the zones filled in, which put the groups in their order.
    fleet = fleet.with_spec(made.spec)
    steps = list(made.steps)
    if steps or any(tags.differing(g.scaling_tags, _marks(fleet)) for g in existing):
        title = f"Set the groups' tags and limits, for scaling by {fleet.spec.scaler}"
        steps.append(Step(title, partial(fleet.aws.retry_while_busy, partial(_hand_over, fleet))))
    # Groups are made empty, since a stock-out would fail their creation. cluster-autoscaler's get
    # their machines with their limits.
    missing = fleet.spec.min - sum(each.size for each in made.groups)
    if missing > 0 and fleet.spec.scaler == "gpuyard" and not fleet.spec.adopt:
        first = made.groups[0]
        order = partial(
            fleet.aws.retry_while_busy, partial(fleet.grow, first.name, first.size + missing)
        )
        steps.append(Step(f"Order {missing} of {fleet.spec.instance_type} in {first.zone}", order))
    return replace(made, steps=tuple(steps))


def _view(fleet: EksPool, group: ManagedNodeGroup, autoscalers: Sequence[Autoscaler]) -> NodeGroup:
    """As it will be without its discovery tags, if they are ours to take off."""
    lent = group.scaling_tags.get(tags.SCALER) == "cluster-autoscaler"
    if group.scaling and fleet.is_exposed(group) and (lent or not fleet.spec.adopt):
        going = tags.discovery(fleet.cluster)
        scaling = group.scaling.copy()
        scaling["Tags"] = [each for each in scaling["Tags"] if each["Key"] not in going]
        group = replace(group, scaling=scaling)
    return fleet.view(group, autoscalers)


def _marks(fleet: EksPool) -> tags.Changes:
    marks: tags.Changes = {names.POOL_LABEL: fleet.pool, tags.SCALER: fleet.spec.scaler}
    if fleet.spec.scaler == "gpuyard":
        marks |= dict.fromkeys(tags.discovery(fleet.cluster))
    return marks


def _hand_over(fleet: EksPool) -> None:
    fleet.sync_autoscaler_tags({})
    for group in fleet.read():
        nodegroups.retag(fleet.aws, group, _marks(fleet))
