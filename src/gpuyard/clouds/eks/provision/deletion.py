"""Plans `gpuyard pool delete` on EKS."""

from gpuyard.clouds.eks import nodegroups, protection
from gpuyard.clouds.eks.pool import EksPool
from gpuyard.clouds.eks.provision import cluster, group_lifecycle, template
from gpuyard.clouds.eks.provision.adoption import plan_release
from gpuyard.clouds.eks.provision.cluster import ClusterAddress
from gpuyard.clouds.eks.provision.identity import ControllerIdentity
from gpuyard.clouds.eks.provision.new_groups import node_role
from gpuyard.clouds.provider import Step
from gpuyard.kube.client import Client


async def plan(pool: EksPool, client: Client) -> list[Step]:
    """Plan to delete what the pool created, and with the last pool also the controller's role."""
    address = ClusterAddress.of(await cluster.require_same_cluster(client, pool.aws, pool.cluster))
    return await pool.aws.call(_steps, pool, address, ControllerIdentity(pool.aws, address, client))


def _steps(pool: EksPool, address: ClusterAddress, controller: ControllerIdentity) -> list[Step]:
    aws, groups = pool.aws, pool.read()
    steps = plan_release(pool, groups)
    to_delete = [] if pool.spec.adopt else [each.name for each in groups]

    def unprotect() -> None:
        # EKS empties a group by setting its size to 0, which leaves protected instances running.
        for group in pool.read():
            protection.lift(aws, group)

    async def delete() -> None:
        await aws.retry_while_busy(unprotect)
        await group_lifecycle.run_all(
            group_lifecycle.delete(aws, pool.cluster, name) for name in to_delete
        )

    if to_delete:
        steps.append(Step(f"Delete the node groups {', '.join(to_delete)}", delete))
    names = [name for name in nodegroups.list_names(aws, pool.cluster) if name not in to_delete]
    staying = [each for name in names if (each := nodegroups.find(aws, pool.cluster, name))]
    role = node_role(address, pool.name)
    if not pool.spec.adopt:
        steps += template.plan_delete(aws, pool.cluster, pool.name)
        # Somebody may have given this role to a group of their own.
        if all(each["nodeRole"] != role.arn for each in staying):
            steps += role.plan_delete(aws)
    if all(nodegroups.pool_of(each) in ("", pool.name) for each in staying):
        steps += controller.plan_delete()
    return steps
