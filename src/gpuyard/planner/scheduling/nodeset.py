"""Sets of nodes, as integers in which bit N stands for the Nth node of a list.

Applying a rule to a whole cluster then costs one AND. Asking each of 5,000 nodes about each of
1,000 pods would take many seconds. `~nodes` is the complement of a set.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from functools import reduce
from operator import or_
from typing import TypeVar

NodeSet = int

K = TypeVar("K", bound=Hashable)


def members(nodes: NodeSet) -> Iterator[int]:
    """Yields the position of each node in the set, lowest first."""
    while nodes:
        lowest = nodes & -nodes
        yield lowest.bit_length() - 1
        nodes ^= lowest


def union(sets: Iterable[NodeSet]) -> NodeSet:
    return reduce(or_, sets, 0)


def group(keys_by_node: Iterable[Iterable[K]]) -> defaultdict[K, NodeSet]:
    """Given the keys of each node in order, returns for each key the nodes that have it."""
    groups: defaultdict[K, NodeSet] = defaultdict(int)
    for position, keys in enumerate(keys_by_node):
        node = 1 << position
        for key in keys:
            groups[key] |= node
    return groups
