"""Node pools: buys nodes for the pods that wait, and returns the nodes that nobody uses."""

import asyncio

from gpuyard.controller.autoscaler.controller import Keeper
from gpuyard.controller.autoscaler.initialization import Arrivals
from gpuyard.controller.autoscaler.scale_down import Departures
from gpuyard.controller.autoscaler.scale_up import Buyer
from gpuyard.controller.mig.ondemand import Slices
from gpuyard.controller.node.missing_agents import Agents
from gpuyard.controller.state.informers import Cluster


class Pools:
    """Plans from the same pods and nodes as `slices`, so nothing is both cut and bought."""

    def __init__(self, cluster: Cluster, slices: Slices, agents: Agents) -> None:
        keeper = Keeper(cluster)
        buyer = Buyer(cluster, slices, keeper, agents)
        self._loops = (
            keeper.loop,
            buyer.loop,
            Arrivals(cluster, keeper).loop,
            Departures(cluster, keeper, buyer).loop,
        )

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for loop in self._loops:
                tasks.create_task(loop.run())
