"""Checks a new pool against the account's quota of vCPUs."""

from collections import Counter
from collections.abc import Container

from gpuyard.api.pool import PoolSpec
from gpuyard.clouds.eks.aws import Aws, AwsError, translate_errors
from gpuyard.clouds.eks.instances import describe
from gpuyard.clouds.provider import Cause, CloudError

# By the type's first letter: the quota for on-demand instances, and that for spot ones.
_QUOTAS = {"g": ("L-DB2E81BA", "L-3819A6DF"), "p": ("L-417A185B", "L-7212CCBC")}


def check_quota(aws: Aws, spec: PoolSpec, cpus: int, own_instances: Container[str]) -> list[str]:
    """Return warnings if the quota is too small for the pool's `max`.

    Raises CloudError if the pool could never have a node, or cannot have its `min` now. `cpus` are
    the vCPUs of one node, and `own_instances` the IDs of the instances that the pool already has.
    """
    if not (codes := _QUOTAS.get(spec.instance_type[0])):
        return [f"gpuyard does not know which quota covers {spec.instance_type}."]
    code = codes[spec.spot]
    try:
        with translate_errors():
            quota = aws.quotas.get_service_quota(ServiceCode="ec2", QuotaCode=code)["Quota"]
            used = _vcpus_in_use(aws, spec, own_instances)
    except AwsError as error:
        return [f"The quota {code} was not checked. {error.message}"]
    limit = int(quota["Value"])
    nodes = max(limit - used, 0) // cpus
    others = f"of which other instances use {used}. That leaves " if used else ""
    finding = (
        f"The EC2 quota {code} in {aws.region} is {limit} vCPUs, "
        f"{others}enough for {nodes} of {spec.instance_type}."
    )
    next_step = f"Ask for {used + cpus * spec.max} in the Service Quotas console."
    if limit < cpus or nodes < spec.min:
        raise CloudError(Cause.QUOTA, finding, next_step)
    return [f"{finding} {next_step}"] if nodes < spec.max else []


def _vcpus_in_use(aws: Aws, spec: PoolSpec, own_instances: Container[str]) -> int:
    """Return how many vCPUs of the pool's quota are used by instances outside the pool."""
    families = ("g", "vt") if spec.instance_type.startswith("g") else ("p",)
    pages = aws.ec2.get_paginator("describe_instances").paginate(
        Filters=[{"Name": "instance-state-name", "Values": ["pending", "running"]}]
    )
    # Capacity Blocks, the third life cycle, have a quota of their own.
    life_cycle = "spot" if spec.spot else None
    types = Counter(
        each["InstanceType"]
        for page in pages
        for reservation in page["Reservations"]
        for each in reservation["Instances"]
        if each["InstanceType"].startswith(families)
        and each.get("InstanceLifecycle") == life_cycle
        and each["InstanceId"] not in own_instances
    )
    return sum(describe(aws, name).cpus * count for name, count in types.items())
