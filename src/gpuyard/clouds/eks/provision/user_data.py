"""The user data of a pool's instances: a NodeConfig for nodeadm, which sets up an EKS node."""

import json
from typing import TYPE_CHECKING, Any

from gpuyard.clouds.provider import NodeGroup

if TYPE_CHECKING:
    from mypy_boto3_eks.type_defs import ClusterTypeDef

# nodeadm merges this into its own containerd config, key by key. On an NVIDIA image its only
# runtime is NVIDIA's, which gives a container the GPUs that the image or a volume's path names.
# The handler `nvidia` stays, for manifests that name it, and runs runc like the default one.
#
# These are the tables of config version 2, which nodeadm takes under containerd 1.7 and migrates
# under containerd 2. It refuses those of version 3 under 1.7. By itself it turns CDI on only from
# Kubernetes 1.32.
_CRI = 'plugins."io.containerd.grpc.v1.cri"'
_CONTAINERD_CONFIG = f"""\
[{_CRI}]
enable_cdi = true

[{_CRI}.containerd]
default_runtime_name = "runc"
""" + "".join(
    f"""
[{_CRI}.containerd.runtimes.{handler}]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "/etc/containerd/base-runtime-spec.json"

[{_CRI}.containerd.runtimes.{handler}.options]
BinaryName = "/usr/sbin/runc"
SystemdCgroup = true
"""
    for handler in ("runc", "nvidia")
)


def for_amazon_image() -> str:
    """Return user data with only the containerd settings. EKS adds how to join the cluster."""
    return _multipart({})


def for_custom_image(cluster: "ClusterTypeDef", node: NodeGroup) -> str:
    """Return user data that also says how to join, because EKS adds nothing for a custom image."""
    network = cluster["kubernetesNetworkConfig"]
    labels = ",".join(f"{key}={value}" for key, value in node.labels.items())
    taints = ",".join(map(str, node.taints))
    joining = {
        "cluster": {
            "name": cluster["name"],
            "apiServerEndpoint": cluster["endpoint"],
            "certificateAuthority": cluster["certificateAuthority"]["data"],
            "cidr": network.get("serviceIpv6Cidr") or network["serviceIpv4Cidr"],
        },
        "kubelet": {"flags": [f"--node-labels={labels}", f"--register-with-taints={taints}"]},
    }
    return _multipart(joining)


def _multipart(spec: dict[str, Any]) -> str:
    config = {
        "apiVersion": "node.eks.aws/v1alpha1",
        "kind": "NodeConfig",
        "spec": spec | {"containerd": {"config": _CONTAINERD_CONFIG}},
    }
    return (
        'MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary="//"\n\n'
        f"--//\nContent-Type: application/node.eks.aws\n\n{json.dumps(config, indent=2)}\n--//--\n"
    )
