"""Runs one controller on the in-memory API server."""

from contextlib import asynccontextmanager

from gpuyard.api import names
from gpuyard.controller.state.informers import Informers
from tests.memory import builders
from tests.memory.tasks import running, settle


@asynccontextmanager
async def controller_running(controller_class, api_server, clock):
    informers = Informers(api_server.client(names.CONTROLLER), builders.IMAGE, clock=clock)
    async with running(informers.run()):
        await informers.synced()
        controller = controller_class(informers)
        async with running(controller.run()):
            await settle()
            yield controller
