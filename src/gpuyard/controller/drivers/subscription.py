"""Decides whether a driver pod needs the host's RHEL or SUSE subscription, and mounts its files."""

from gpuyard.api.driver import DriverSpec
from gpuyard.api.gpunode import HostStatus
from gpuyard.controller.drivers.images import needs_toolkit
from gpuyard.kube.objects import Node
from gpuyard.model import subscription
from gpuyard.model.subscription import SubscriptionFile


def mounts(spec: DriverSpec, host: HostStatus, node: Node) -> tuple[SubscriptionFile, ...]:
    """The subscription files to mount into the driver pod.

    Only files that exist: a missing host path would stop even an image that does not need it.
    """
    # CRI-O mounts RHEL's subscription into every container by itself.
    crio = node.status.node_info.container_runtime_version.startswith("cri-o")
    if not _installs_headers(spec, host) or (crio and host.os_id == "rhel"):
        return ()
    files = subscription.FILES.get(host.os_id, ())
    return tuple(file for file in files if file.host_path in (host.subscription_files or ()))


def missing(spec: DriverSpec, host: HostStatus) -> str:
    """Which subscription files the node lacks, as a sentence. "" if none, or if not known yet."""
    if host.subscription_files is None or not _installs_headers(spec, host):
        return ""
    return subscription.missing(host.os_id, host.subscription_files)


def _installs_headers(spec: DriverSpec, host: HostStatus) -> bool:
    return not (spec.precompiled or needs_toolkit(host))
