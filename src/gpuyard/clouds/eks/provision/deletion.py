"""What `pool delete` has left to do."""

from gpuyard.clouds.eks import nodegroups, protection
from gpuyard.clouds.eks.pool import EksPool
from gpuyard.clouds.eks.provision import cluster, group_lifecycle, template
from gpuyard.clouds.eks.provision.adoption import plan_release
from gpuyard.clouds.eks.provision.cluster import Address
from gpuyard.clouds.eks.provision.identity import Identity
from gpuyard.clouds.eks.provision.new_groups import node_role
from gpuyard.clouds.provider import Step
from gpuyard.kube.client import Client


async def plan(fleet: EksPool, client: Client) -> list[Step]:
    address = Address.of(await cluster.behind(client, fleet.aws, fleet.cluster))
    return await fleet.aws.call(_steps, fleet, address, Identity(fleet.aws, address, client))


def _steps(fleet: EksPool, address: Address, controller: Identity) -> list[Step]:
    aws, groups = fleet.aws, fleet.read()
    steps = plan_release(fleet, groups)
    doomed = [] if fleet.spec.adopt else [each.name for each in groups]

    def unprotect() -> None:
        """EKS empties a group by setting its size to 0, which protected instances outlast."""
        for group in fleet.read():
            protection.lift(aws, group)

    async def delete() -> None:
        await aws.retry_while_busy(unprotect)
        await group_lifecycle.together(
            group_lifecycle.delete(aws, fleet.cluster, name) for name in doomed
        )

    if doomed:
        steps.append(Step(f"Delete the node groups {', '.join(doomed)}", delete))
    names = [name for name in nodegroups.listed(aws, fleet.cluster) if name not in doomed]
    staying = [each for name in names if (each := nodegroups.find(aws, fleet.cluster, name))]
    role = node_role(address, fleet.pool)
    if not fleet.spec.adopt:
        steps += template.plan_delete(aws, fleet.cluster, fleet.pool)
        # Somebody may have given it to a group of their own.
        if all(each["nodeRole"] != role.arn for each in staying):
            steps += role.plan_delete(aws)
    if all(nodegroups.pool_of(each) in ("", fleet.pool) for each in staying):
        steps += controller.plan_delete()
    return steps
