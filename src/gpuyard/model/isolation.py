"""Keeps an exception that one node causes from ending a calculation over all nodes."""

from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def isolate(
    compute: Callable[[Sequence[Item]], Result], items: Sequence[Item]
) -> tuple[Result, list[tuple[Item, Exception]]]:
    """Runs `compute` without the items that make it raise.

    Returns the result, and the items that were left out, each with its exception. `compute` must
    have no side effects. An exception that no single item causes is raised.
    """
    try:
        return compute(items), []
    except Exception:
        compute(())
        if not (failed := _failures(compute, items)):
            raise
    left_out = {id(item) for item, _ in failed}
    return compute([item for item in items if id(item) not in left_out]), failed


def _failures(
    compute: Callable[[Sequence[Item]], object], items: Sequence[Item]
) -> list[tuple[Item, Exception]]:
    """Finds the items that raise, by bisection: one in a thousand costs about twenty calls."""
    try:
        compute(items)
    except Exception as error:
        if len(items) <= 1:
            return [(item, error) for item in items]
        half = len(items) // 2
        return _failures(compute, items[:half]) + _failures(compute, items[half:])
    return []
