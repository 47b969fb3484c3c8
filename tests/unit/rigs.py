"""A simulated machine with a real NVML child on it."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from gpuyard.host.nvml.client import Nvml
from gpuyard.host.pci import pci_devices
from gpuyard.host.root import Root
from gpuyard.sandbox.simulator.loader import scratch_machine
from gpuyard.sandbox.simulator.machine import Machine
from gpuyard.sandbox.simulator.spec import parse_gpus


class Rig:
    def __init__(self, path, environment):
        self.root, self.machine, self.nvml = Root(path), Machine(path), Nvml(environment)
        self.addresses = [each.address for each in pci_devices(self.root) if each.is_nvidia_gpu]

    async def close(self):
        self.nvml.close()
        await self.nvml.wait_closed()


@pytest.fixture
async def build():
    async with AsyncExitStack() as stack:

        def build(gpus):
            rig = Rig(*stack.enter_context(scratch_machine(parse_gpus(gpus).cards)))
            stack.push_async_callback(rig.close)
            return rig

        yield build


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)
