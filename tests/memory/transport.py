"""The real client, with a function call in place of each HTTP exchange."""

from types import SimpleNamespace

import msgspec

from gpuyard.kube.client import Client
from gpuyard.kube.connection import Connection, Credentials
from gpuyard.kube.transport import Transport
from tests.memory.status import Refusal


class MemoryClient(Client):
    """A Client of an in-memory server. It works with or without `async with`."""

    def __init__(self, serve, manager, **options):
        connection = Connection("memory://api-server", _credentials)
        super().__init__(connection, manager, **options)
        self._transport = _MemoryTransport(connection, serve, manager)

    async def __aenter__(self):
        return self


class _MemoryTransport(Transport):
    """Keeps the real deadlines, retries and errors."""

    def __init__(self, connection, serve, manager):
        self._connection = connection
        self._serve = serve
        self._manager = manager

    async def close(self):
        pass

    async def _send(self, request, credentials):
        try:
            return _Response(200, await self._serve(request, self._manager))
        except Refusal as refusal:
            return _Response(refusal.code, refusal.body)


class _Response:
    """The part of aiohttp's response that the transport uses. A watch's body is a generator."""

    def __init__(self, status, body):
        self.status = status
        self.headers = {}
        self.content = SimpleNamespace(iter_any=self._lines)
        self._body = body

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exc_info):
        if not isinstance(self._body, dict):
            await self._body.aclose()

    def release(self):
        pass

    async def read(self):
        return msgspec.json.encode(self._body)

    async def _lines(self):
        async for event in self._body:
            yield msgspec.json.encode(event) + b"\n"


async def _credentials(refused):
    return Credentials(tls=None)
