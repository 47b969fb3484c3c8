"""Observes the node's operating system and its container runtime."""

import asyncio
from collections.abc import Callable

from gpuyard.agent.observe.informers import NodeInformers
from gpuyard.api.gpunode import HostStatus
from gpuyard.host.features import feature_labels, host_status, with_runtime
from gpuyard.host.reslice import is_read_only
from gpuyard.host.root import Root
from gpuyard.host.runtime.reader import RuntimeReader
from gpuyard.host.subscription import with_subscription

_POLL_SECONDS = 5.0


class HostObserver:
    """Keeps `status` current. The runtime's config can change, since pods outlive its restart."""

    def __init__(self, root: Root, cluster: NodeInformers, on_change: Callable[[], None]) -> None:
        self.feature_labels = feature_labels(root)
        self.status = self._system = host_status(root)
        self.read_only = is_read_only(root)
        self._root = root
        self._reader = RuntimeReader(root)
        self._cluster = cluster
        self._on_change = on_change

    async def refresh(self) -> None:
        node = self._cluster.node
        version = node.status.node_info.container_runtime_version if node else ""
        # In a thread, because a search of /proc is slow on a node with many processes.
        status = await asyncio.to_thread(self._read, version)
        read_only = is_read_only(self._root)
        if (status, read_only) != (self.status, self.read_only):
            self.status, self.read_only = status, read_only
            self._on_change()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await self.refresh()

    def _read(self, runtime_version: str) -> HostStatus:
        status = with_runtime(self._system, self._reader.read(runtime_version))
        return with_subscription(status, self._root)
