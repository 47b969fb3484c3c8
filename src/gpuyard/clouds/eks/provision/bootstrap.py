"""Plans `gpuyard eks bootstrap`, which creates an EKS cluster that can take GPU pools."""

import os
import re
import shutil
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from gpuyard.clouds.eks import instances, nodegroups
from gpuyard.clouds.eks.aws import Aws, none_if_absent
from gpuyard.clouds.eks.provision import cluster, group_lifecycle, identity, login, roles
from gpuyard.clouds.eks.provision.cluster import ClusterAddress
from gpuyard.clouds.provider import Step
from gpuyard.errors import GpuyardError, UsageError
from gpuyard.kube import contexts

if TYPE_CHECKING:
    from mypy_boto3_ec2.type_defs import SubnetTypeDef
    from mypy_boto3_eks.type_defs import ClusterTypeDef

_SYSTEM_GROUP = "system"
# EKS puts no control plane in these zones.
_UNSUPPORTED_ZONE_IDS = ("use1-az3", "usw1-az2", "cac1-az3")


class Request(Struct, frozen=True, kw_only=True):
    """The options of `gpuyard eks bootstrap`.

    An empty field takes its default from the AWS configuration, from EKS or from the default VPC.
    """

    name: str
    region: str = ""
    version: str = ""
    subnets: tuple[str, ...] = ()
    system_type: str = "t3.medium"
    system_nodes: int = 2
    admins: tuple[str, ...] = ()
    kubeconfig: Path | None = None


async def plan(request: Request) -> list[Step]:
    """Return the steps that are still needed.

    A cluster that gpuyard did not create gets only the admins and the kubeconfig context.
    """
    if not re.fullmatch(r"[0-9A-Za-z][\w-]{0,99}", request.name, re.ASCII):
        raise UsageError(
            f"{request.name!r} cannot be the name of an EKS cluster.",
            "Use up to 100 letters, digits, hyphens and underscores.",
        )
    for admin in request.admins:
        if not re.fullmatch(r"arn:[\w-]+:iam::\d{12}:(role|user)/\S+", admin):
            raise UsageError(f"{admin!r} is not the ARN of an IAM role or user.", "Check --admin.")
    aws = Aws(request.region)
    return await aws.call(lambda: _Bootstrap(aws, request).steps())


class _Bootstrap:
    def __init__(self, aws: Aws, request: Request) -> None:
        self._request, self._name = request, request.name
        self._aws = aws
        _, partition, _, _, account, _ = aws.sts.get_caller_identity()["Arn"].split(":", 5)
        self._address = ClusterAddress(partition, aws.region, account, request.name)
        self._tag = (roles.CLUSTER_TAG, request.name)

    def steps(self) -> list[Step]:
        existing = cluster.find(self._aws, self._name)
        if existing and existing["status"] in ("FAILED", "DELETING"):
            raise GpuyardError(
                f"The EKS cluster {self._name} is {existing['status']}.",
                "Run this again once it is deleted, or choose another name.",
            )
        ready = existing if existing and existing["status"] in ("ACTIVE", "UPDATING") else None
        steps = []
        if not existing or self._tag in existing.get("tags", {}).items():
            steps = self._plan_cluster(existing, bool(ready))
        elif not ready:
            cluster.require_usable(self._aws, self._name)
        for admin in self._request.admins:
            if not (ready and self._is_admin(admin)):
                grant = partial(
                    roles.retry_while_role_propagates, self._aws, partial(self._make_admin, admin)
                )
                steps.append(Step(f"Make {admin} an admin of the cluster", grant))
        return steps + self._plan_context(ready)

    def _plan_cluster(self, existing: "ClusterTypeDef | None", ready: bool) -> list[Step]:
        """Plan what is missing of the roles, the cluster, the system group and the add-on."""
        aws, name = self._aws, self._name
        subnets = self._subnets(existing)
        policies = ("AmazonEKSClusterPolicy",)
        role = roles.Role(self._address, "cluster", self._tag, "eks.amazonaws.com", policies)
        node_role = roles.for_nodes(self._address, "system", self._tag)
        steps = role.plan_create(aws) + node_role.plan_create(aws)
        if not ready:
            title = f"{'Wait for' if existing else 'Create'} the cluster {name} in {aws.region}"
            create = partial(self._create, role.arn, [each["SubnetId"] for each in subnets])
            steps.append(Step(f"{title}, which takes about 10 minutes", create))
        system = nodegroups.find(aws, name, _SYSTEM_GROUP) if ready else None
        if system and system["status"] in nodegroups.WORKING:
            return steps + identity.plan_agent(aws, name)
        if system and self._tag not in system.get("tags", {}).items():
            raise GpuyardError(
                f"The node group {_SYSTEM_GROUP} is {system['status']}, and is not gpuyard's.",
                "Repair or delete it, and run this again.",
            )
        return [
            *steps,
            self._plan_system_group(node_role.arn, subnets),
            *identity.plan_agent(aws, name),
        ]

    def _subnets(self, existing: "ClusterTypeDef | None") -> "list[SubnetTypeDef]":
        ids = existing["resourcesVpcConfig"]["subnetIds"] if existing else self._request.subnets
        defaults: Any = {"Filters": [{"Name": "default-for-az", "Values": ["true"]}]}
        paginator = self._aws.ec2.get_paginator("describe_subnets")
        pages = paginator.paginate(SubnetIds=ids) if ids else paginator.paginate(**defaults)
        subnets = [
            each
            for page in pages
            for each in page["Subnets"]
            if ids or each["AvailabilityZoneId"] not in _UNSUPPORTED_ZONE_IDS
        ]
        if len({each["AvailabilityZone"] for each in subnets}) < 2:
            source = "The subnets given are" if ids else f"{self._aws.region}'s default VPC is"
            raise GpuyardError(
                f"{source} not in two zones, which EKS needs.",
                "Pass --subnet for each of two or more zones of one VPC.",
            )
        return subnets

    async def _create(self, role: str, subnets: list[str]) -> None:
        describe = partial(cluster.find, self._aws, self._name)
        version: Any = {"version": self._request.version} if self._request.version else {}

        def request() -> object:
            return describe() or self._aws.eks.create_cluster(
                name=self._name,
                roleArn=role,
                # The private endpoint lets nodes without internet access join.
                resourcesVpcConfig={"subnetIds": subnets, "endpointPrivateAccess": True},
                # The SDK's default is still the aws-auth ConfigMap.
                accessConfig={
                    "authenticationMode": "API",
                    "bootstrapClusterCreatorAdminPermissions": True,
                },
                tags=dict([self._tag]),
                **version,
            )

        def ended() -> bool:
            return bool(
                (current := describe()) and current["status"] not in ("PENDING", "CREATING")
            )

        await roles.retry_while_role_propagates(self._aws, request)
        await self._aws.wait_until(ended, f"the cluster {self._name}", minutes=30)
        await self._aws.call(cluster.require_usable, self._aws, self._name)

    def _plan_system_group(self, role: str, subnets: "list[SubnetTypeDef]") -> Step:
        machine = instances.describe(self._aws, self._request.system_type)
        offered = instances.zones(self._aws, machine.name)
        if not (
            ids := [each["SubnetId"] for each in subnets if each["AvailabilityZone"] in offered]
        ):
            raise GpuyardError(
                f"{machine.name} is not offered in the cluster's zones.", "Change --system-type."
            )
        size = self._request.system_nodes
        request = {
            "clusterName": self._name,
            "nodegroupName": _SYSTEM_GROUP,
            "nodeRole": role,
            "subnets": ids,
            "instanceTypes": [machine.name],
            "amiType": "AL2023_ARM_64_STANDARD" if machine.arm else "AL2023_x86_64_STANDARD",
            "scalingConfig": {"minSize": size, "desiredSize": size, "maxSize": size},
            "tags": dict([self._tag]),
        }
        return Step(
            f"Create the node group {_SYSTEM_GROUP} with {size} of {machine.name}",
            partial(group_lifecycle.create, self._aws, request),
        )

    @property
    def _admin_policy(self) -> str:
        policy = "cluster-access-policy/AmazonEKSClusterAdminPolicy"
        return f"arn:{self._address.partition}:eks::aws:{policy}"

    def _is_admin(self, principal: str) -> bool:
        paginator = self._aws.eks.get_paginator("list_associated_access_policies")
        pages = none_if_absent(
            lambda: [*paginator.paginate(clusterName=self._name, principalArn=principal)]
        )
        return any(
            (each["policyArn"], each["accessScope"]["type"]) == (self._admin_policy, "cluster")
            for page in pages or ()
            for each in page["associatedAccessPolicies"]
        )

    def _make_admin(self, principal: str) -> None:
        eks = self._aws.eks
        entry: Any = {"clusterName": self._name, "principalArn": principal}
        if not none_if_absent(lambda: eks.describe_access_entry(**entry)):
            eks.create_access_entry(**entry)
        scope: Any = {"type": "cluster"}
        eks.associate_access_policy(**entry, policyArn=self._admin_policy, accessScope=scope)

    def _plan_context(self, ready: "ClusterTypeDef | None") -> list[Step]:
        address = self._address
        name = f"{address.name}.{address.region}.{address.account}"
        # Read now, so that a faulty file is reported before the ten-minute wait for the cluster.
        file = contexts.File(self._request.kubeconfig)
        if ready and file.has(name, *self._kubeconfig_entries(ready)):
            return []

        def write() -> None:
            entries = self._kubeconfig_entries(cluster.require_usable(self._aws, self._name))
            contexts.File(file.path).use(name, *entries)

        title = f"Add the context {name} to {file.path}, and make it the current one"
        return [Step(title, partial(self._aws.call, write))]

    def _kubeconfig_entries(
        self, cluster_info: "ClusterTypeDef"
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the `cluster` and the `user` entry for a kubeconfig."""
        server = {
            "server": cluster_info["endpoint"],
            "certificate-authority-data": cluster_info["certificateAuthority"]["data"],
        }
        # kubectl may be run with another PATH, as outside this virtual environment.
        program = shutil.which("gpuyard", path=os.path.dirname(sys.executable)) or "gpuyard"
        plugin: dict[str, Any] = {
            "apiVersion": login.EXEC_API,
            "command": program,
            "args": ["eks", "token", self._name, "--region", self._address.region],
        }
        if profile := os.environ.get("AWS_PROFILE"):
            plugin["env"] = [{"name": "AWS_PROFILE", "value": profile}]
        return server, {"exec": plugin}
