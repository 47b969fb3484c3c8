"""Finds and checks the EKS cluster, and derives the names of its IAM roles and other resources."""

import base64
import hashlib
import re
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from gpuyard.clouds.eks.aws import Aws, none_if_absent
from gpuyard.clouds.provider import Cause, CloudError
from gpuyard.errors import GpuyardError
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.errors import NotFound

if TYPE_CHECKING:
    from mypy_boto3_eks.type_defs import ClusterTypeDef


class ClusterAddress(Struct, frozen=True):
    """The parts of a cluster's ARN, which are known even before the cluster exists."""

    partition: str
    region: str
    account: str
    name: str

    @classmethod
    def of(cls, cluster: "ClusterTypeDef") -> "ClusterAddress":
        _, partition, _, region, account, _ = cluster["arn"].split(":", 5)
        return cls(partition, region, account, cluster["name"])

    def arn(self, service: str, resource: str) -> str:
        region = "" if service == "iam" else self.region
        return f"arn:{self.partition}:{service}:{region}:{self.account}:{resource}"

    def unique_name(self, purpose: str, *more: str) -> str:
        """Return a stable name for a role or a launch template of this cluster.

        It ends in a hash, because IAM's names ignore case and are shared by all regions.
        """
        digest = hashlib.sha256(repr((self.region, self.name, purpose, more)).encode()).hexdigest()
        return f"gpuyard-{self.name[:18]}-{purpose[:28]}-{digest[:8]}"


def find(aws: Aws, name: str) -> "ClusterTypeDef | None":
    return none_if_absent(lambda: aws.eks.describe_cluster(name=name)["cluster"])


def require_usable(aws: Aws, name: str) -> "ClusterTypeDef":
    """Describe the cluster, or raise CloudError if it is missing or not active."""
    if not (cluster := find(aws, name)):
        raise CloudError(
            Cause.OTHER,
            f"This AWS account has no EKS cluster {name} in {aws.region}.",
            "Check --cluster, --region and AWS_PROFILE, or make one with `gpuyard eks bootstrap`.",
        )
    if cluster["status"] not in ("ACTIVE", "UPDATING"):
        raise CloudError(
            Cause.OTHER,
            f"The EKS cluster {name} is {cluster['status']}.",
            "Try again when it is ACTIVE.",
        )
    return cluster


async def require_same_cluster(client: Client, aws: Aws, name: str) -> "ClusterTypeDef":
    """Describe the cluster, after checking that `client` is connected to it.

    Through another cluster's API server, the pool's busy nodes would look idle.
    """

    def certificates(pem: str) -> set[str]:
        return set(re.findall(r"BEGINCERTIFICATE-+([^-]+)", "".join(pem.split())))

    cluster_info = await aws.call(require_usable, aws, name)
    with suppress(NotFound):
        root = await client.get(
            kinds.CONFIG_MAP, "kube-root-ca.crt", dict[str, Any], namespace="kube-system"
        )
        theirs = base64.b64decode(cluster_info["certificateAuthority"]["data"]).decode()
        if not certificates(theirs) & certificates(root["data"]["ca.crt"]):
            raise GpuyardError(
                f"The kubeconfig's cluster is not the EKS cluster {name}: "
                "their certificate authorities differ.",
                "Check --context, --cluster and --region.",
            )
    return cluster_info
