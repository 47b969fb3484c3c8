"""The liveness and readiness endpoints."""

import contextlib
from collections.abc import AsyncIterator, Callable, Mapping

from aiohttp import web

# Says what is wrong, or nothing.
Probe = Callable[[], str]


@contextlib.asynccontextmanager
async def serving(port: int, probes: Mapping[str, Probe]) -> AsyncIterator[None]:
    async def answer(request: web.Request) -> web.Response:
        wrong = probes[request.path]()
        return web.Response(status=503 if wrong else 200, text=f"{wrong or 'ok'}\n")

    application = web.Application()
    application.add_routes(web.get(path, answer) for path in probes)
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, port=port).start()
        yield
    finally:
        await runner.cleanup()
