"""Waiting for a condition, with a deadline and an explanation."""

from collections.abc import Callable
from pathlib import Path

from gpuyard.errors import GpuyardError
from gpuyard.runtime.backoff import Backoff
from gpuyard.runtime.polling import poll_until_blocking

# Generous, since a busy machine is slow and a failure that can be seen sooner is raised sooner.
SECONDS = 120
_INTERVAL = Backoff(0.05, 0.5, factor=1.02)


def wait(what: str, done: Callable[[], object], explain: Callable[[], str]) -> None:
    """Waits until `done()` is true. At the deadline, raises an error with `explain()`'s text."""
    if not poll_until_blocking(done, timeout=SECONDS, interval=_INTERVAL):
        raise GpuyardError(f"Gave up after {SECONDS} s of waiting for {what}.", explain())


def tail(log: Path, lines: int = 12) -> str:
    """Returns the last lines of a log file, as text for an error message."""
    try:
        text = log.read_bytes()[-16384:].decode(errors="replace")
    except FileNotFoundError:
        return f"{log.stem} never started."
    return "\n".join([f"The log of {log.stem} ends with:", *text.splitlines()[-lines:]])
