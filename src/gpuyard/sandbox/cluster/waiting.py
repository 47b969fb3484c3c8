"""Waiting for a condition, with a deadline and an explanation."""

import time
from collections.abc import Callable
from pathlib import Path

from gpuyard.errors import GpuyardError

# Generous, since a busy machine is slow and a failure that can be seen sooner is raised sooner.
SECONDS = 120


def wait(what: str, done: Callable[[], object], explain: Callable[[], str]) -> None:
    """Returns when `done()` is true. Past the deadline, fails with what `explain()` says."""
    start = time.monotonic()
    while not done():
        waited = time.monotonic() - start
        if waited > SECONDS:
            raise GpuyardError(f"Gave up after {SECONDS} s of waiting for {what}.", explain())
        time.sleep(min(0.5, 0.05 + waited / 50))


def tail(log: Path, lines: int = 12) -> str:
    try:
        text = log.read_bytes()[-16384:].decode(errors="replace")
    except FileNotFoundError:
        return f"{log.stem} never started."
    return "\n".join([f"The log of {log.stem} ends with:", *text.splitlines()[-lines:]])
