from contextlib import ExitStack

import pytest

from gpuyard.host import reslice
from gpuyard.host.nvml.client import Nvml
from gpuyard.host.pci import pci_devices
from gpuyard.host.root import Root
from gpuyard.model.hardware import Card
from gpuyard.planner.mig.changes import plan
from gpuyard.sandbox.simulator.loader import scratch_machine
from gpuyard.sandbox.simulator.machine import Machine


class Host:
    """A scratch machine, reached through the real NVML child."""

    def __init__(self, path, environment):
        self.root, self.machine, self.nvml = Root(path), Machine(path), Nvml(environment)
        self.environment = environment

    async def card(self, index=0):
        pci = [device for device in pci_devices(self.root) if device.is_nvidia_gpu][index]
        return Card(pci, await self.nvml.describe(pci.address))

    async def gpu(self, index=0):
        return (await self.card(index)).gpu

    async def change(self, wanted, index=0):
        """One pass of look, plan and apply. Returns the plan."""
        card = await self.card(index)
        planned = plan(card.gpu, wanted, (await reslice.users(self.nvml, card)).keys())
        await reslice.apply(self.root, self.nvml, card, planned.steps)
        return planned


@pytest.fixture
async def host():
    hosts = []
    with ExitStack() as stack:

        def host(*models):
            hosts.append(Host(*stack.enter_context(scratch_machine(models))))
            return hosts[-1]

        yield host
        for each in hosts:
            each.nvml.close()
            await each.nvml.wait_closed()
