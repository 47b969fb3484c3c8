"""Reading the status conditions of any object: a Node, a pod or one of gpuyard's resources."""

from collections.abc import Iterable
from typing import Protocol


class _Condition(Protocol):
    @property
    def type(self) -> str: ...

    @property
    def status(self) -> str: ...


def is_ready(conditions: Iterable[_Condition]) -> bool:
    """Whether the condition `Ready` is present with the status `True`."""
    return any(each.type == "Ready" and each.status == "True" for each in conditions)
