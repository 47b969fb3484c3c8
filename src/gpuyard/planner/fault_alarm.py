"""Decides whether so many GPUs have failed together that they probably have one cause.

Evictions, reboots and replacements would then cost much and repair nothing, so they pause.
"""

from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple

from gpuyard.api.gpunode import EXCLUDED, GpuNodeSpec, GpuNodeStatus

# No alarm below these counts: all GPUs of one machine can fail together, and a very small cluster
# must still have its one or two faulty GPUs repaired.
MIN_NODES = 2
MIN_GPUS = 3
# The alarm needs more than this share of the cluster's GPUs.
MAX_FAULTY_PERCENT = 20
# Faults that accumulate over a longer time are taken to have separate causes.
WINDOW_SECONDS = 600


class FaultyGpu(NamedTuple):
    """A GPU with an active fault, which began at `since` in Unix seconds."""

    since: int
    node: str
    reason: str


def faulty_gpus(node: str, spec: GpuNodeSpec, status: GpuNodeStatus) -> list[FaultyGpu]:
    """The faulty GPUs of one node, without those that a person has taken out of service."""
    return [
        FaultyGpu(gpu.fault_since, node, gpu.fault)
        for gpu in status.gpus
        if gpu.fault and gpu.uuid not in spec.quarantine and gpu.reason != EXCLUDED
    ]


def failed_together(faulty: Iterable[FaultyGpu], total_gpus: int) -> list[FaultyGpu]:
    """The largest group of faults that raises the alarm, or an empty list if there is none."""
    faulty = sorted(faulty)
    windows = [
        range(first, bisect_left(faulty, each.since + WINDOW_SECONDS, key=lambda gpu: gpu.since))
        for first, each in enumerate(faulty)
    ]
    for window in sorted(windows, key=len, reverse=True):
        if len(window) < MIN_GPUS or 100 * len(window) <= MAX_FAULTY_PERCENT * total_gpus:
            break
        group = faulty[window.start : window.stop]
        if len({each.node for each in group}) >= MIN_NODES:
            return group
    return []
