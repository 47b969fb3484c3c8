"""Whether a node's driver pod needs the host's subscription, and which of its files it gets."""

from gpuyard.api.driver import DriverSpec
from gpuyard.api.gpunode import HostStatus
from gpuyard.controller.drivers.images import needs_toolkit
from gpuyard.kube.objects import Node
from gpuyard.model import subscription
from gpuyard.model.subscription import SubscriptionFile


def mounts(spec: DriverSpec, host: HostStatus, node: Node) -> tuple[SubscriptionFile, ...]:
    """Only files that exist: a missing one would also stop an image that has no need of it."""
    # CRI-O mounts RHEL's subscription into every container by itself.
    crio = node.status.node_info.container_runtime_version.startswith("cri-o")
    if not _installs_headers(spec, host) or (crio and host.os_id == "rhel"):
        return ()
    files = subscription.FILES.get(host.os_id, ())
    return tuple(file for file in files if file.host_path in (host.subscription_files or ()))


def missing(spec: DriverSpec, host: HostStatus) -> str:
    """Says what the node lacks. Empty if it lacks nothing, or if its agent has not looked."""
    if host.subscription_files is None or not _installs_headers(spec, host):
        return ""
    return subscription.missing(host.os_id, host.subscription_files)


def _installs_headers(spec: DriverSpec, host: HostStatus) -> bool:
    return not (spec.precompiled or needs_toolkit(host))
