"""Records which part of the agent gave a card its problem, so that no one has to parse reasons."""

from typing import Literal

from gpuyard.model.hardware import Problem

# hardware:   the driver, NVML or the node's files.
# handover:   the GPUs are left to another device plugin, a driver upgrade or maintenance.
# fault:      an Xid or a health signal.
# quarantine: an administrator took the device out of service.
# validation: the device has not passed the CUDA check, or cannot run that check yet.
Source = Literal["hardware", "handover", "fault", "quarantine", "validation"]


class SourcedProblem(Problem, frozen=True):
    """A Problem with its source. The plain Problem is part of `gpuyard inspect`'s JSON."""

    source: Source = "hardware"


def with_source(problem: Problem, source: Source) -> SourcedProblem:
    """Returns a copy of `problem` that names `source`."""
    return SourcedProblem(problem.reason, problem.message, problem.transient, source)


def source_of(problem: Problem) -> Source:
    """Returns the problem's source. A scan of the hardware reports plain Problems."""
    return problem.source if isinstance(problem, SourcedProblem) else "hardware"
