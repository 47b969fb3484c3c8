"""Finds the host's subscription files. Their content is never read."""

from msgspec.structs import replace

from gpuyard.api.gpunode import HostStatus
from gpuyard.host.root import Root
from gpuyard.model.subscription import FILES, SubscriptionFile


def with_subscription(host: HostStatus, root: Root) -> HostStatus:
    """Returns `host` with the subscription paths that exist, on a system that has subscriptions."""
    if host.os_id not in FILES:
        return host
    found = tuple(file.host_path for file in FILES[host.os_id] if _exists(root, file))
    return replace(host, subscription_files=found)


def _exists(root: Root, file: SubscriptionFile) -> bool:
    if file.type == "Directory":
        # An unregistered system has the directories, but they are empty.
        return bool(root.names(root.resolve(file.host_path)))
    return root.locate(file.host_path).is_file()
