"""Kubernetes' resource quantities, such as `250m` and `1.5Gi`."""

import math
import re
from collections.abc import Mapping
from fractions import Fraction
from functools import lru_cache

CPU = "cpu"
PODS = "pods"

_SUFFIXES = {
    **{suffix: Fraction(1000) ** power for power, suffix in enumerate("num", start=-3)},
    **{suffix: Fraction(1000) ** power for power, suffix in enumerate("kMGTPE", start=1)},
    **{f"{suffix}i": Fraction(1024) ** power for power, suffix in enumerate("KMGTPE", start=1)},
}
_QUANTITY = re.compile(
    rf"([+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+))(?:[eE]([+-]?[0-9]+)|({'|'.join(_SUFFIXES)}))?"
)
# Kubernetes stores any exponent, and counts with 64 bits.
_LARGEST = 2**63 - 1
_LARGEST_EXPONENT = 100


@lru_cache(maxsize=4096)
def amount(resource: str, quantity: str) -> int:
    """In the scheduler's units, rounded up: millicores for CPU, and ones for all else.

    Raises ValueError for what is no quantity.
    """
    if not (match := _QUANTITY.fullmatch(quantity)):
        raise ValueError(f"{quantity!r} is not a quantity")
    number, exponent, suffix = match.groups()
    power = max(-_LARGEST_EXPONENT, min(int(exponent or 0), _LARGEST_EXPONENT))
    value = Fraction(number) * _SUFFIXES.get(suffix, Fraction(10) ** power)
    return min(math.ceil(value * 1000 if resource == CPU else value), _LARGEST)


def amounts(quantities: Mapping[str, str]) -> dict[str, int]:
    return {resource: amount(resource, quantity) for resource, quantity in quantities.items()}
