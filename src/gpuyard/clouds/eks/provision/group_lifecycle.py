"""Creates and deletes managed node groups, and waits until EKS has finished."""

import asyncio
from collections.abc import Awaitable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from gpuyard.clouds.ec2_errors import cause_of_launch_failure
from gpuyard.clouds.eks.aws import Aws, found, scrubbed
from gpuyard.clouds.eks.nodegroups import WORKING, find
from gpuyard.clouds.eks.provision import roles
from gpuyard.clouds.provider import CloudError

if TYPE_CHECKING:
    from mypy_boto3_eks.type_defs import NodegroupTypeDef

_TIMEOUT_MINUTES = 40


async def create(aws: Aws, request: dict[str, Any]) -> None:
    """Takes up where an earlier try stopped, and returns when the group works."""
    cluster, name = request["clusterName"], request["nodegroupName"]
    look = partial(find, aws, cluster, name)
    if (left := await aws.call(look)) and left["status"] not in ("CREATING", *WORKING):
        await delete(aws, cluster, name)
    await roles.once_known(aws, lambda: look() or aws.eks.create_nodegroup(**request))

    def works() -> bool:
        if (group := look()) and group["status"] == "CREATE_FAILED":
            raise _failed("create", group)
        return bool(group and group["status"] in WORKING)

    await aws.wait_until(works, f"the node group {name}", _TIMEOUT_MINUTES)


async def delete(aws: Aws, cluster: str, name: str) -> None:
    look = partial(find, aws, cluster, name)

    def begun() -> bool:
        if (group := look()) and group["status"] != "DELETING":
            found(lambda: aws.eks.delete_nodegroup(clusterName=cluster, nodegroupName=name))
        return True

    def gone() -> bool:
        if (group := look()) and group["status"] == "DELETE_FAILED":
            raise _failed("delete", group)
        return not group

    for done in (begun, gone):
        await aws.wait_until(done, f"the deletion of the node group {name}", _TIMEOUT_MINUTES)


async def together(work: Iterable[Awaitable[None]]) -> None:
    """Each group takes minutes. One that fails does not stop the others."""
    for result in await asyncio.gather(*work, return_exceptions=True):
        if result:
            raise result


def _failed(verb: str, group: "NodegroupTypeDef") -> CloudError:
    issues = group.get("health", {}).get("issues", ())
    said = "; ".join(f"{each['code']}: {each['message']}" for each in issues)
    return CloudError(
        cause_of_launch_failure(said),
        f"EKS could not {verb} the node group {group['nodegroupName']}: "
        + scrubbed(said or "it gives no reason"),
        "Put that right, and run the command again.",
    )
