"""Detects the Kubernetes distribution from the server's version, its APIs and the nodes' labels."""

from collections.abc import Collection, Mapping

from gpuyard.install.options import Platform

MICROK8S_LABEL = "microk8s.io/cluster"

# Substrings of the server's version, which is known even before the cluster has a node.
_BY_VERSION: Mapping[str, Platform] = {"-eks-": "eks", "+k3s": "k3s", "+rke2": "rke2"}
_BY_NODE_LABEL: Mapping[str, Platform] = {
    MICROK8S_LABEL: "microk8s",
    "kubernetes.azure.com/cluster": "aks",
    "kubernetes.azure.com/agentpool": "aks",
}

# Amazon's NVIDIA images, AL2023 and Bottlerocket alike, configure no runtime named runc.
_HANDLERS: Mapping[Platform, str] = {"eks": "nvidia", "openshift": "crun"}

_RANCHER = (
    "The distribution's own RuntimeClass nvidia works only on nodes that have NVIDIA's runtime. "
    "GPU pods need no runtimeClassName."
)
NOTES: Mapping[Platform, str] = {
    "eks": "On Amazon's NVIDIA images a pod that asks for no GPU can see them all, if its image "
    "sets NVIDIA_VISIBLE_DEVICES=all. `gpuyard pool create` sets up the node groups that it makes "
    "so that no pod can. For other nodes, `gpuyard doctor` prints the change to make.",
    "k3s": _RANCHER,
    "rke2": _RANCHER,
}


def detect(version: str, node_labels: Collection[str], *, serves_scc: bool) -> Platform:
    """Returns the cluster's platform. OpenShift takes precedence, as it also runs on the clouds."""
    if serves_scc:
        return "openshift"
    found = [platform for mark, platform in _BY_VERSION.items() if mark in version]
    found += [platform for mark, platform in _BY_NODE_LABEL.items() if mark in node_labels]
    return found[0] if found else "plain"


def runtime_handler(platform: Platform) -> str:
    """Returns the handler name of the default container runtime on the platform's GPU nodes."""
    return _HANDLERS.get(platform, "runc")
