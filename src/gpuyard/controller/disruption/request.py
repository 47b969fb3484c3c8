"""What a controller asks of `Disruptions.request`, and the answers that it can get."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from gpuyard.kube.objects import Pod


@dataclass(frozen=True, kw_only=True)
class Scope:
    """What a disruption affects on its node.

    `loses_capacity` makes the node count against the budget. It is False for an empty node, and
    for capacity that is already out of service, so that neither ever waits for the budget.

    `evict` and `veto` are pure functions of the pods on the node, and may be called with cached
    pods and again with a live list. `evict` selects the pods that must go. `veto` says why
    nothing may be done now, or returns "". `explanation` is for the Event on each evicted pod.
    """

    loses_capacity: bool
    explanation: str
    evict: Callable[[Sequence[Pod]], Iterable[Pod]] = lambda pods: ()
    veto: Callable[[Sequence[Pod]], str] = lambda pods: ""


class WaitingFor(StrEnum):
    """The step at which a disruption is held up, in the order of the steps."""

    VETO = "Veto"
    BUDGET = "Budget"
    # The scheduler has not refused the probe pod yet.
    SCHEDULER = "Scheduler"
    # The scheduler has seen the taint, but may still finish a binding that it began before.
    BINDINGS = "Bindings"
    EVICTION = "Eviction"
    TERMINATION = "Termination"


@dataclass(frozen=True)
class Waiting:
    """The node is not drained yet. Request again after `retry_after` seconds, or on a change."""

    cause: WaitingFor
    message: str
    retry_after: float | None


@dataclass(frozen=True)
class Drained:
    """The node is held for the caller, and the pods in its scope have gone."""
