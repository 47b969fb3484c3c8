"""Node pools: buys nodes for the pods that wait, and returns the nodes that nobody uses."""

import asyncio

from gpuyard.controller.autoscaler.controller import GpuPoolController
from gpuyard.controller.autoscaler.initialization import NodeInitialization
from gpuyard.controller.autoscaler.scale_down import ScaleDown
from gpuyard.controller.autoscaler.scale_up import ScaleUp
from gpuyard.controller.node.missing_agents import MissingAgentController
from gpuyard.controller.state.cluster import ClusterState
from gpuyard.controller.state.informers import Informers


class Autoscaler:
    """Plans from the same pods and nodes as on-demand MIG, through `state`."""

    def __init__(
        self, cluster: Informers, state: ClusterState, agents: MissingAgentController
    ) -> None:
        keeper = GpuPoolController(cluster)
        buyer = ScaleUp(cluster, state, keeper, agents)
        self._loops = (
            keeper.loop,
            buyer.loop,
            NodeInitialization(cluster, keeper).loop,
            ScaleDown(cluster, keeper, buyer).loop,
        )

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for loop in self._loops:
                tasks.create_task(loop.run())
