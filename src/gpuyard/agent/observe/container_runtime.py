"""Keeps the agent's picture of the container runtime current."""

import asyncio
from collections.abc import Callable

from gpuyard.agent.observe.informers import NodeInformers
from gpuyard.api.runtime import RuntimeStatus
from gpuyard.host.root import Root
from gpuyard.host.runtime.reader import RuntimeReader

_POLL_SECONDS = 5.0


class RuntimeObserver:
    """The runtime's status, which can change under the agent: pods outlive a runtime's restart."""

    def __init__(self, root: Root, cluster: NodeInformers, on_change: Callable[[], None]) -> None:
        self.status = RuntimeStatus()
        self._reader = RuntimeReader(root)
        self._cluster = cluster
        self._on_change = on_change

    async def refresh(self) -> None:
        node = self._cluster.node
        version = node.status.node_info.container_runtime_version if node else ""
        # In a thread, because a search of /proc is slow on a node with many processes.
        status = await asyncio.to_thread(self._reader.read, version)
        if status != self.status:
            self.status = status
            self._on_change()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await self.refresh()
