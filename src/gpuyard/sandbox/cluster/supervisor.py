"""The main loop of a first process (PID 1), which keeps services running and reaps orphans."""

import os
import signal
import socket
import time
from pathlib import Path
from typing import NoReturn

from gpuyard.sandbox.cluster.plan import Service

_SECONDS_BETWEEN_STARTS = 1.0


def run(services: list[Service], logs: Path, environment: dict[str, str]) -> NoReturn:
    """Runs the services forever. Each has its output in `logs`/NAME.log and its PID in NAME.pid."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # which, for a first process, is to ignore it
    running: dict[int, Service] = {}
    not_before = {service.name: 0.0 for service in services}
    while True:
        for service in services:
            due = service not in running.values() and time.monotonic() >= not_before[service.name]
            if due and _may_start(service):
                not_before[service.name] = time.monotonic() + _SECONDS_BETWEEN_STARTS
                try:
                    running[_start(service, logs, environment)] = service
                except OSError as error:
                    print(f"cannot start {service.name}: {error}", flush=True)
        pid, status = _reap(block=len(running) == len(services))
        if pid in running:
            code = os.waitstatus_to_exitcode(status)
            print(f"{running.pop(pid).name} ended with status {code}", flush=True)


def _may_start(service: Service) -> bool:
    if service.after_port:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", service.after_port)) == 0
    return service.after_path is None or os.path.exists(service.after_path)


def _start(service: Service, logs: Path, environment: dict[str, str]) -> int:
    log, flags = logs / f"{service.name}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND
    pid = os.posix_spawn(
        service.argv[0],
        service.argv,
        environment,
        file_actions=[(os.POSIX_SPAWN_OPEN, 1, log, flags, 0o644), (os.POSIX_SPAWN_DUP2, 1, 2)],
        # Signals that Python or the caller's shell ignores would stay ignored in every container.
        setsigdef=signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP},
    )
    (logs / f"{service.name}.pid").write_text(str(pid))
    return pid


def _reap(*, block: bool) -> tuple[int, int]:
    try:
        pid, status = os.waitpid(-1, 0 if block else os.WNOHANG)
    except ChildProcessError:
        pid = status = 0
    if not pid:
        time.sleep(0.05)
    return pid, status
