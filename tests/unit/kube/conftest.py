import pytest

from gpuyard.kube.client import Client
from tests.unit.kube.scripted import Server


@pytest.fixture
async def server():
    server = Server()
    await server.start()
    yield server
    await server.stop()


@pytest.fixture
async def client(server):
    async with Client(server.connection()) as client:
        yield client
