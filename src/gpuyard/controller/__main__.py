"""The controller's process, as its Deployment starts it."""

import argparse
import asyncio
import logging
import os
import signal
import sys
from contextlib import nullcontext
from pathlib import Path

from prometheus_client import Gauge, generate_latest

from gpuyard import __version__
from gpuyard.api import names
from gpuyard.controller.manager import run_controllers
from gpuyard.controller.state.informers import Informers
from gpuyard.errors import GpuyardError
from gpuyard.kube.client import Client
from gpuyard.kube.connection import Connection
from gpuyard.kube.lease import LeaderElector
from gpuyard.runtime import health_server

log = logging.getLogger("gpuyard.controller")

_LEADING = Gauge("gpuyard_controller_leading", "1 in the replica that holds the Lease, else 0.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python3 -m gpuyard.controller", description=__doc__)
    parser.add_argument("--kubeconfig", type=Path, help="run outside a pod, and open no port")
    path = parser.parse_args().kubeconfig
    for name in ("POD_NAME", "GPUYARD_IMAGE"):
        if not os.environ.get(name):
            parser.error(f"{name} is not set. This runs in the pod that `gpuyard install` makes.")
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    log.info("gpuyard controller %s", __version__)
    secrets = [it for it in os.environ.get("GPUYARD_IMAGE_PULL_SECRETS", "").split(",") if it]
    try:
        asyncio.run(_serve(path, os.environ["POD_NAME"], os.environ["GPUYARD_IMAGE"], secrets))
    except (GpuyardError, OSError) as error:
        sys.exit(f"The controller cannot start: {error}")


def _connect(path: Path | None) -> Connection:
    if path is None:
        return Connection.in_cluster()
    from gpuyard.kube import kubeconfig

    return kubeconfig.load(path)


async def _serve(path: Path | None, pod_name: str, image: str, pull_secrets: list[str]) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with Client(_connect(path), manager=names.CONTROLLER) as client:

        async def serve_term() -> None:
            # New caches each time: nothing is decided on a view from before another's term.
            with _LEADING.track_inprogress():
                await run_controllers(Informers(client, image, pull_secrets))

        election = LeaderElector(client, names.NAMESPACE, names.CONTROLLER, pod_name)
        # A task that fails ends the process, so to answer at all is to be alive.
        answers = {"/healthz": lambda: "", "/readyz": lambda: election.trouble}
        serving = health_server.serving(names.CONTROLLER_PORT, answers, lambda _: generate_latest())
        async with nullcontext() if path else serving, asyncio.TaskGroup() as tasks:
            running = tasks.create_task(election.run(serve_term))
            await stop.wait()
            running.cancel()
    log.info("Stopped")


if __name__ == "__main__":
    main()
