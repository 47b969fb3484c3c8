"""The controller's process: logging, probes, leader election and shutdown."""

import argparse
import asyncio
import logging
import os
import signal
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import NoReturn

from prometheus_client import Gauge

from gpuyard import __version__
from gpuyard.api import names
from gpuyard.controller.manager import run_controllers
from gpuyard.controller.state.informers import Informers
from gpuyard.errors import GpuyardError
from gpuyard.kube.client import Client
from gpuyard.kube.connection import Connection
from gpuyard.kube.lease import LeaderElector
from gpuyard.runtime import health_server, logs, workqueue
from gpuyard.runtime.collectors import render_metrics

log = logging.getLogger("gpuyard.controller")

_LEADING = Gauge("gpuyard_controller_leading", "1 in the replica that holds the Lease, else 0.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python3 -m gpuyard.controller", description=__doc__)
    parser.add_argument("--kubeconfig", type=Path, help="run outside a pod, and open no port")
    parser.add_argument(
        "--log-level",
        choices=("debug", "info", "warning", "error"),
        default="info",
        help="the least severe messages to log (default: info)",
    )
    arguments = parser.parse_args()
    for name in ("POD_NAME", "GPUYARD_IMAGE"):
        if not os.environ.get(name):
            parser.error(f"{name} is not set. This runs in the pod that `gpuyard install` makes.")
    logs.configure(arguments.log_level)
    log.info("gpuyard controller %s", __version__)
    secrets = _listed_in("GPUYARD_IMAGE_PULL_SECRETS")
    pod_name, image = os.environ["POD_NAME"], os.environ["GPUYARD_IMAGE"]
    # Not `asyncio.run`, which would wait for worker threads after the Lease has been released.
    loop = asyncio.new_event_loop()
    try:
        loop.run_until_complete(_serve(arguments.kubeconfig, pod_name, image, secrets))
    except (GpuyardError, OSError) as error:
        sys.exit(f"The controller cannot start: {error}")
    except Exception:
        log.exception("The controller failed")
        _exit_now(1)
    log.info("Stopped")
    _exit_now(0)


def _listed_in(variable: str) -> list[str]:
    return list(filter(None, os.environ.get(variable, "").split(",")))


def _exit_now(status: int) -> NoReturn:
    """Ends the process without waiting for its threads.

    A thread cannot be cancelled, and a cloud call in one could undo the work of the next leader.
    """
    os._exit(status)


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

        async def lead() -> None:
            # The informers start only now, so no decision rests on a cache from before this term.
            with _LEADING.track_inprogress():
                await run_controllers(
                    Informers(client, image, pull_secrets),
                    usage_labels=_listed_in("GPUYARD_USAGE_LABELS"),
                    in_pod=path is None,
                )

        elector = LeaderElector(client, names.NAMESPACE, names.CONTROLLER, pod_name)
        probes = {"/healthz": workqueue.stuck_reconciles, "/readyz": lambda: elector.last_error}
        serving = health_server.serving(names.CONTROLLER_PORT, probes, render_metrics)
        async with nullcontext() if path else serving, asyncio.TaskGroup() as tasks:
            running = tasks.create_task(elector.run(lead, on_lost=lambda: _exit_now(1)))
            await stop.wait()
            running.cancel()


if __name__ == "__main__":
    main()
