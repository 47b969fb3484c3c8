"""What EC2 says of an instance type: its GPUs, its zones and its quota."""

from collections import Counter
from collections.abc import Container
from typing import Any

from msgspec import Struct

from gpuyard.api.pool import PoolSpec, Shape
from gpuyard.clouds.eks.aws import Aws, Refused, translated
from gpuyard.clouds.provider import Cause, CloudError
from gpuyard.planner.scaleup.templates import estimate_allocatable

# By the type's first letter: the quota for on-demand instances, and that for spot ones.
_QUOTAS = {"g": ("L-DB2E81BA", "L-3819A6DF"), "p": ("L-417A185B", "L-7212CCBC")}


class InstanceType(Struct, frozen=True):
    name: str
    arm: bool
    cpus: int
    shape: Shape


def describe(aws: Aws, name: str) -> InstanceType:
    wanted: Any = [name]
    try:
        with translated():
            [info] = aws.ec2.describe_instance_types(InstanceTypes=wanted)["InstanceTypes"]
    except Refused as error:
        if error.code != "InvalidInstanceType":
            raise
        message = f"EC2 has no instance type {name} in {aws.region}."
        raise CloudError(Cause.OTHER, message, "Name one such as g6.xlarge.") from None
    gpus = [g for g in info.get("GpuInfo", {}).get("Gpus", ()) if g["Manufacturer"] == "NVIDIA"]
    cpus = info["VCpuInfo"]["DefaultVCpus"]
    # The VPC's network plugin gives each pod an address of the machine's first network card.
    network = info["NetworkInfo"]
    interfaces = network["NetworkCards"][0]["MaximumNetworkInterfaces"]
    pods = min(interfaces * (network["Ipv4AddressesPerInterface"] - 1) + 2, 110)
    shape = Shape(
        # A fraction of a card has a Count of 0.
        gpus=sum(each.get("LogicalGpuCount") or each["Count"] for each in gpus),
        product=gpus[0]["Name"] if gpus else "",
        gpu_memory_mib=gpus[0]["MemoryInfo"]["SizeInMiB"] if gpus else 0,
        allocatable=estimate_allocatable(cpus, info["MemoryInfo"]["SizeInMiB"], pods),
    )
    return InstanceType(
        name, "arm64" in info["ProcessorInfo"]["SupportedArchitectures"], cpus, shape
    )


def with_gpus(aws: Aws, name: str) -> InstanceType:
    if not (found := describe(aws, name)).shape.gpus:
        raise CloudError(
            Cause.OTHER,
            f"The instance type {name} has no NVIDIA GPU.",
            "Choose one of the families g4dn, g5, g6, g6e, p4d or p5, for example.",
        )
    return found


def zones(aws: Aws, name: str) -> set[str]:
    pages = aws.ec2.get_paginator("describe_instance_type_offerings").paginate(
        LocationType="availability-zone", Filters=[{"Name": "instance-type", "Values": [name]}]
    )
    return {each["Location"] for page in pages for each in page["InstanceTypeOfferings"]}


def check_quota(aws: Aws, spec: PoolSpec, cpus: int, own: Container[str]) -> list[str]:
    """Raises if the pool could never have a node, or cannot have its `min` now. Returns warnings.

    `own` are the instances that it has already.
    """
    if not (codes := _QUOTAS.get(spec.instance_type[0])):
        return [f"gpuyard does not know which quota covers {spec.instance_type}."]
    code = codes[spec.spot]
    try:
        with translated():
            quota = aws.quotas.get_service_quota(ServiceCode="ec2", QuotaCode=code)["Quota"]
            used = _used(aws, spec, own)
    except Refused as error:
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


def _used(aws: Aws, spec: PoolSpec, own: Container[str]) -> int:
    """The vCPUs that others hold of the pool's quota."""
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
        and each["InstanceId"] not in own
    )
    return sum(describe(aws, name).cpus * count for name, count in types.items())
