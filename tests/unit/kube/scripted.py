"""A loopback server that answers from a script, for faults that a real one will not show on cue."""

import asyncio
import json

from aiohttp import web

from gpuyard.kube.connection import Connection, Credentials, tls_context


class Server:
    def __init__(self):
        self.port = 0
        self.requests = []
        self._answers = asyncio.Queue()

    async def start(self):
        self._runner = web.ServerRunner(
            web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.01
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        self.port = self._runner.addresses[0][1]

    async def stop(self):
        await self._runner.cleanup()

    def connection(self, token=lambda refused: ""):
        tls = tls_context(None, verify=False)

        async def credentials(refused):
            return Credentials(tls, token(refused))

        return Connection(f"http://127.0.0.1:{self.port}", credentials)

    def answer(self, *answers):
        """Each is used once, in order. A request with no answer left waits for one."""
        for each in answers:
            self._answers.put_nowait(each)

    async def request(self, number):
        await until(lambda: len(self.requests) > number)
        return self.requests[number]

    async def _handle(self, request):
        self.requests.append(request)
        answer = await self._answers.get()
        return await answer(request) if callable(answer) else answer


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


def node(name, version="1", **labels):
    return {"metadata": {"name": name, "resourceVersion": version, "labels": labels}}


def page(*items, version="1", more=""):
    metadata = {"resourceVersion": version, "continue": more}
    return web.json_response({"metadata": metadata, "items": items})


def status(code, message="no", reason="", **headers):
    body = {"kind": "Status", "code": code, "message": message, "reason": reason}
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return web.json_response(body, status=code, headers=headers)


def event(type, object):
    return json.dumps({"type": type, "object": object}, ensure_ascii=False).encode() + b"\n"


def stream(*chunks, then="end"):
    async def answer(request):
        response = web.StreamResponse()
        await response.prepare(request)
        for chunk in chunks:
            await response.write(chunk)
        if then == "hang":
            await asyncio.Event().wait()
        if then == "drop":
            request.transport.close()
        return response

    return answer
