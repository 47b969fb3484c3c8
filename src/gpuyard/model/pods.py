"""A pod that waits for a node, and the rules that say which nodes it may have."""

from msgspec import Struct

from gpuyard.api.names import GPU_RESOURCE

# Stands for the node's name where a requirement wants a label's key. No label can have this key.
NODE_NAME = ""


class Taint(Struct, frozen=True):
    key: str
    value: str = ""
    effect: str = "NoSchedule"

    def __str__(self) -> str:
        return f"{self.key}{'=' if self.value else ''}{self.value}:{self.effect}"


CORDON = Taint("node.kubernetes.io/unschedulable")


class Toleration(Struct, frozen=True):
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
    """One expression of a node affinity."""

    key: str
    operator: str
    values: tuple[str, ...] = ()


class PodInfo(Struct, frozen=True, kw_only=True):
    """`key` is `namespace/name`, and `created` is in seconds.

    A node must meet every requirement of any one term of `node_affinity`, if there are terms.
    `rejected_nodes` names the nodes where the scheduler turned it down by a rule that is not here.
    `multi_device_resources` names the device resources of which a single container asks for
    more than one.
    """

    key: str
    requests: dict[str, int]
    priority: int = 0
    created: float = 0
    node_selector: dict[str, str] = {}
    node_affinity: tuple[tuple[Requirement, ...], ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    scheduling_gates: tuple[str, ...] = ()
    rejected_nodes: frozenset[str] = frozenset()
    multi_device_resources: tuple[str, ...] = ()


def is_device(resource: str) -> bool:
    """Whether it is a GPU or a slice, under its own name or one that a policy gave it."""
    return resource.startswith("nvidia.com/")


def is_gpu_resource(resource: str) -> bool:
    """By its name alone. NVIDIA's network cards have resources under the prefix too."""
    return resource.startswith((GPU_RESOURCE, "nvidia.com/mig-"))
