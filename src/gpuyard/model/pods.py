"""The scheduler's view of a pod: its requests, and the rules that limit its choice of nodes."""

from msgspec import Struct

# Stands for the node's name where a Requirement takes a label's key. No label can have this key.
NODE_NAME = ""


class Taint(Struct, frozen=True):
    """A node's taint, which keeps off the pods that do not tolerate it."""

    key: str
    value: str = ""
    effect: str = "NoSchedule"

    def __str__(self) -> str:
        return f"{self.key}{'=' if self.value else ''}{self.value}:{self.effect}"


CORDON = Taint("node.kubernetes.io/unschedulable")


class Toleration(Struct, frozen=True):
    """A pod's toleration. An empty key or effect matches every key or effect."""

    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""

    def tolerates(self, taint: Taint) -> bool:
        return (
            self.key in ("", taint.key)
            and self.effect in ("", taint.effect)
            and (self.operator == "Exists" or self.value == taint.value)
        )


class Requirement(Struct, frozen=True):
    """One expression of a node affinity term."""

    key: str
    operator: str
    values: tuple[str, ...] = ()


class PodInfo(Struct, frozen=True, kw_only=True):
    """A pod as the planner sees it."""

    # `namespace/name`.
    key: str
    requests: dict[str, int]
    priority: int = 0
    # Seconds since the Unix epoch.
    created: float = 0
    node_selector: dict[str, str] = {}
    # If there are terms, a node must meet every requirement of at least one term.
    node_affinity: tuple[tuple[Requirement, ...], ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    scheduling_gates: tuple[str, ...] = ()
    # The nodes where the real scheduler rejected the pod, by a rule that the planner lacks.
    rejected_nodes: frozenset[str] = frozenset()
    # The GPU resources of which a single container asks for more than one.
    multi_device_resources: tuple[str, ...] = ()
