"""HTTP to the API server: credentials, deadlines, back-pressure and framing."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

import aiohttp
import msgspec

from gpuyard import __version__
from gpuyard.kube.connection import Connection, Credentials
from gpuyard.kube.errors import KubeError, Unreachable, refusal

JSON = "application/json"

_CONNECT_SECONDS = 5
# Far above any object that etcd stores. It only keeps a broken peer from filling our memory.
_LONGEST_LINE = 64 << 20


class Request(NamedTuple):
    """One HTTP request to the API server."""

    action: str  # Completes "Cannot ..." in errors.
    method: str
    path: str
    query: Mapping[str, str] = {}
    body: object = None
    content_type: str = JSON
    accept: str = JSON
    waits_when_throttled: bool = True


class Transport:
    """An HTTP session that turns every failure into a KubeError."""

    def __init__(self, connection: Connection, user_agent: str) -> None:
        self._connection = connection
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(socket_factory=_keepalive_socket),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"User-Agent": f"{user_agent}/{__version__}"},
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
        )

    async def close(self) -> None:
        await self._session.close()

    async def read(self, request: Request, seconds: float) -> bytes:
        """The body of a successful response."""
        async with self.open(request, seconds) as response:
            return await response.read()

    @asynccontextmanager
    async def open(self, request: Request, seconds: float) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yields a successful response. The deadline covers retries and reading the body."""
        # A login may be waiting for a person, so it comes before the deadline starts.
        credentials = await self._connection.credentials(False)
        try:
            async with (
                asyncio.timeout(seconds) as deadline,
                await self._send_with_retries(request, credentials, deadline) as response,
            ):
                if not 200 <= response.status < 300:
                    raise refusal(request.action, await response.read(), response.status)
                yield response
        except (aiohttp.ClientError, OSError) as error:
            raise _unreachable(self._connection.server, request.action, error) from error

    async def _send_with_retries(
        self, request: Request, credentials: Credentials, deadline: asyncio.Timeout
    ) -> aiohttp.ClientResponse:
        """Sends a request, and repeats it only after a 401 or 429: those had no effect."""
        renewed = False
        while True:
            response = await self._send(request, credentials)
            pause = _retry_after(response)
            left = (deadline.when() or 0) - asyncio.get_running_loop().time()
            if response.status == 401 and not renewed:
                response.release()
                deadline.reschedule(None)  # The login may be waiting for a person.
                credentials, renewed = await self._connection.credentials(True), True
                deadline.reschedule(asyncio.get_running_loop().time() + left)
            elif response.status == 429 and request.waits_when_throttled and pause < left:
                response.release()
                await asyncio.sleep(pause)
            else:
                return response

    async def _send(self, request: Request, credentials: Credentials) -> aiohttp.ClientResponse:
        headers = {"Accept": request.accept, "Content-Type": request.content_type}
        if token := credentials.token:
            if not (token.isascii() and token.isprintable()):
                raise KubeError("The token holds characters that no token has.", "Get a new one.")
            headers["Authorization"] = f"Bearer {token}"
        return await self._session.request(
            request.method,
            self._connection.server + request.path,
            params=request.query,
            data=None if request.body is None else msgspec.json.encode(request.body),
            headers=headers,
            ssl=credentials.tls,
            server_hostname=self._connection.tls_server_name,
            proxy=self._connection.proxy,
            allow_redirects=False,
        )


async def lines(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Yields a stream's lines. Only `\\n` ends one: JSON may hold other line breaks raw."""
    rest = bytearray()
    async for chunk in chunks:
        *whole, tail = chunk.split(b"\n")
        for piece in whole:
            line, rest = bytes(rest) + piece, bytearray()
            if line.strip():
                yield line
        rest += tail
        if len(rest) > _LONGEST_LINE:
            raise aiohttp.ClientPayloadError(f"an event is over {_LONGEST_LINE >> 20} MiB long")
    if rest.strip():
        raise aiohttp.ClientPayloadError("the stream ended within an event")


def _retry_after(response: aiohttp.ClientResponse) -> float:
    asked = response.headers.get("Retry-After", "")
    return max(float(asked), 0.1) if asked.isdecimal() else 1


def _keepalive_socket(address: tuple[Any, ...]) -> socket.socket:
    """A socket that notices within half a minute when the far end of a quiet watch has vanished."""
    sock = socket.socket(*address[:3])
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in ("TCP_KEEPIDLE", 15), ("TCP_KEEPINTVL", 5), ("TCP_KEEPCNT", 3):
        if hasattr(socket, option):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    return sock


def _unreachable(server: str, action: str, error: Exception) -> Unreachable:
    advice = "Check that the cluster is running and that this address is the right one."
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        cause = f"its certificate is not trusted: {error.certificate_error}"
        advice = "Check the certificate authority and the server name in the kubeconfig."
    elif isinstance(error, aiohttp.ClientHttpProxyError):
        # This error's own text has the proxy's password in it.
        cause = f"the proxy answered {error.status} {error.message}"
    elif isinstance(error, TimeoutError):
        cause = "it did not answer in time"
    elif isinstance(error, aiohttp.ClientConnectorError):
        # asyncio words each of these as "Connect call failed".
        inner = error.os_error
        plain = isinstance(inner, ConnectionError) and inner.errno
        detail = os.strerror(plain) if plain else inner.strerror or "the connection was closed"
        cause = f"connecting to {error.host} failed: {detail}"
    elif isinstance(error, aiohttp.ClientPayloadError) and error.__cause__:
        cause = "the connection broke"
    else:
        cause = str(error).rstrip(".") or type(error).__name__
    return Unreachable(f"Cannot {action} at {server}: {cause}.", advice)
