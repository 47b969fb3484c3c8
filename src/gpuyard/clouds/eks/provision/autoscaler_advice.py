"""The settings that a user's own cluster-autoscaler needs to scale a pool."""

import json

from gpuyard.clouds.eks import tags
from gpuyard.clouds.eks.provision import roles
from gpuyard.clouds.eks.provision.cluster import ClusterAddress


def advice(cluster: ClusterAddress) -> tuple[tuple[str, str], ...]:
    """Return the flags and the IAM policy for cluster-autoscaler, each as (title, text)."""
    flags = (
        "--cloud-provider=aws",
        f"--node-group-auto-discovery=asg:tag={','.join(tags.discovery(cluster.name))}",
        "--expander=least-waste",
        "--scale-down-delay-type-local=true",
    )
    reads = [
        "autoscaling:DescribeAutoScalingGroups",
        "autoscaling:DescribeAutoScalingInstances",
        "autoscaling:DescribeLaunchConfigurations",
        "autoscaling:DescribeScalingActivities",
        "ec2:DescribeImages",
        "ec2:DescribeInstanceTypes",
        "ec2:DescribeLaunchTemplateVersions",
        "ec2:GetInstanceTypesFromInstanceRequirements",
        "eks:DescribeNodegroup",
    ]
    writes = ["autoscaling:SetDesiredCapacity", "autoscaling:TerminateInstanceInAutoScalingGroup"]
    discovered = {f"aws:ResourceTag/{k}": v for k, v in tags.discovery(cluster.name).items()}
    policy = roles.policy(
        {"Action": reads, "Resource": "*"},
        {"Action": writes, "Resource": "*", "Condition": {"StringEquals": discovered}},
    )
    return (
        ("Flags for cluster-autoscaler", "\n".join(flags)),
        ("IAM policy for cluster-autoscaler's service account", json.dumps(policy, indent=2)),
    )
