"""What runs in the replica that holds the Lease."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from gpuyard.controller.autoscaler import Pools
from gpuyard.controller.drivers import Drivers
from gpuyard.controller.health.fault_alarm import Alarms
from gpuyard.controller.mig.eviction import LayoutEvictions
from gpuyard.controller.mig.ondemand import Slices
from gpuyard.controller.node.missing_agents import Agents
from gpuyard.controller.node.no_gpu_label import Reboots
from gpuyard.controller.placeholder.controller import Placeholders
from gpuyard.controller.policy.controller import Policies
from gpuyard.controller.state.informers import Cluster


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
