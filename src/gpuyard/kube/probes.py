"""What the cluster asks of a pod over HTTP: liveness, readiness and metrics."""

import contextlib
from collections.abc import AsyncIterator, Callable, Mapping

from aiohttp import web

# Says what is wrong, or nothing.
Probe = Callable[[], str]

_PROMETHEUS_TEXT = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}


@contextlib.asynccontextmanager
async def serving(
    port: int, probes: Mapping[str, Probe], metrics: Callable[[], bytes] | None = None
) -> AsyncIterator[None]:
    """`probes` is by path. `metrics` gives the page /metrics, in Prometheus' text format."""

    async def answer(request: web.Request) -> web.Response:
        if metrics and request.path == "/metrics":
            return web.Response(body=metrics(), headers=_PROMETHEUS_TEXT)
        wrong = probes[request.path]()
        return web.Response(status=503 if wrong else 200, text=f"{wrong or 'ok'}\n")

    application = web.Application()
    paths = [*probes, "/metrics"] if metrics else probes
    application.add_routes(web.get(path, answer) for path in paths)
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, port=port).start()
        yield
    finally:
        await runner.cleanup()
