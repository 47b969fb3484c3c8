"""The controller's own metrics."""

from collections.abc import Iterator, Sized
from dataclasses import dataclass


@dataclass
class LoopMetrics:
    waiting: Sized
    passes: int = 0
    seconds: float = 0
    errors: int = 0


# The loops that are running, by name.
LOOPS: dict[str, LoopMetrics] = {}


def page() -> bytes:
    """In Prometheus' text format."""
    return "".join(f"{line}\n" for line in _lines()).encode()


def _lines() -> Iterator[str]:
    loops = {f'{{loop="{name}"}}': loop for name, loop in LOOPS.items()}
    yield "# TYPE gpuyard_controller_leading gauge"
    yield f"gpuyard_controller_leading {int(bool(loops))}"
    yield "# TYPE gpuyard_reconcile_seconds summary"
    for labels, loop in loops.items():
        yield f"gpuyard_reconcile_seconds_count{labels} {loop.passes}"
        yield f"gpuyard_reconcile_seconds_sum{labels} {loop.seconds}"
    yield "# TYPE gpuyard_reconcile_errors_total counter"
    for labels, loop in loops.items():
        yield f"gpuyard_reconcile_errors_total{labels} {loop.errors}"
    yield "# TYPE gpuyard_reconcile_waiting gauge"
    for labels, loop in loops.items():
        yield f"gpuyard_reconcile_waiting{labels} {len(loop.waiting)}"
