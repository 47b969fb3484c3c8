"""What runs in the replica that holds the Lease."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from gpuyard.controller.agents import Agents
from gpuyard.controller.alarms import Alarms
from gpuyard.controller.cluster import Cluster
from gpuyard.controller.drivers import Drivers
from gpuyard.controller.layouts import LayoutEvictions
from gpuyard.controller.placeholders import Placeholders
from gpuyard.controller.policies import Policies
from gpuyard.controller.pools import Pools
from gpuyard.controller.reboots import Reboots
from gpuyard.controller.slices import Slices


class Controller(Protocol):
    async def run(self) -> None: ...


CONTROLLERS: tuple[Callable[[Cluster], Controller], ...] = (
    Placeholders,
    Policies,
    LayoutEvictions,
    Reboots,
    Alarms,
    Drivers,
)


async def lead(cluster: Cluster) -> None:
    """Runs until cancelled. Controllers are made only once the caches are complete."""
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(cluster.run())
        await cluster.synced()
        agents = Agents(cluster)
        tasks.create_task(agents.run())
        await agents.synced()
        slices = Slices(cluster)
        controllers = [make(cluster) for make in CONTROLLERS]
        controllers += [slices, Pools(cluster, slices, agents)]
        for controller in controllers:
            tasks.create_task(controller.run())
