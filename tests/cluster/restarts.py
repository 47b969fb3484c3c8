"""The controller, in a thread, killed after every write and started afresh."""

import asyncio
import threading
from contextlib import contextmanager

from gpuyard.api import names
from gpuyard.controller.manager import run_controllers
from gpuyard.controller.state.informers import Informers
from gpuyard.kube.client import Client
from tests.cluster.helpers import repeating


def _fatal(method):
    async def write(self, *arguments, **options):
        if options.get("subresource") == "status" or _is_event(arguments[0]):
            return await method(self, *arguments, **options)
        # One at a time, so that no write of the dead reaches the server after its successor's.
        async with self.turn:
            await method(self, *arguments, **options)
            self.wrote.set()
            return await asyncio.Future()

    return write


def _is_event(subject):
    return isinstance(subject, dict) and subject["kind"] == "Event"


class _Mortal(Client):
    """Never returns from a write that succeeds, other than of a status or an Event."""

    create, patch, delete = map(_fatal, (Client.create, Client.patch, Client.delete))

    def __init__(self, connection):
        super().__init__(connection, names.CONTROLLER)
        self.turn, self.wrote = asyncio.Lock(), asyncio.Event()


@contextmanager
def restarting_controller(sandbox, image, between):
    """Calls `between` whenever no controller runs."""
    done = threading.Event()

    async def live():
        async with _Mortal(sandbox.connection()) as client, asyncio.TaskGroup() as tasks:
            leading = tasks.create_task(run_controllers(Informers(client, image)))
            while not (client.wrote.is_set() or done.is_set()):
                await asyncio.sleep(0.02)
            leading.cancel()

    def relay():
        if not done.is_set():
            between()
            asyncio.run(live())

    with repeating(relay, 0):
        try:
            yield
        finally:
            done.set()
