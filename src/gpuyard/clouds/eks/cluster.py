"""The EKS cluster, and the names that follow from it."""

import hashlib
from typing import TYPE_CHECKING

from msgspec import Struct

from gpuyard.clouds.eks.aws import Aws, found
from gpuyard.clouds.provider import Cause, CloudError

if TYPE_CHECKING:
    from mypy_boto3_eks.type_defs import ClusterTypeDef


class Address(Struct, frozen=True):
    """Known before the cluster exists."""

    partition: str
    region: str
    account: str
    name: str

    @classmethod
    def of(cls, cluster: "ClusterTypeDef") -> "Address":
        _, partition, _, region, account, _ = cluster["arn"].split(":", 5)
        return cls(partition, region, account, cluster["name"])

    def arn(self, service: str, resource: str) -> str:
        region = "" if service == "iam" else self.region
        return f"arn:{self.partition}:{service}:{region}:{self.account}:{resource}"

    def unique(self, purpose: str, *more: str) -> str:
        """A name for a role or a template. IAM's names ignore case and span all regions."""
        digest = hashlib.sha256(repr((self.region, self.name, purpose, more)).encode()).hexdigest()
        return f"gpuyard-{self.name[:18]}-{purpose[:28]}-{digest[:8]}"


def find(aws: Aws, name: str) -> "ClusterTypeDef | None":
    return found(lambda: aws.eks.describe_cluster(name=name)["cluster"])


def usable(aws: Aws, name: str) -> "ClusterTypeDef":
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
