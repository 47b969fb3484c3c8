"""Validates a pool's name and spec, and turns changed settings into a patch."""

from collections.abc import Mapping
from typing import Any

import msgspec

from gpuyard.api.pool import PoolSpec
from gpuyard.errors import UsageError
from gpuyard.model.pool import Path, name_error, spec_errors


def check_name(name: str) -> None:
    if error := name_error(name):
        raise UsageError(f"{name!r} cannot be the name of a pool: {error}")


def check(spec: PoolSpec) -> None:
    if found := [str(each) for each in spec_errors(spec)]:
        raise UsageError("\n".join(found))


def patch(changed: Mapping[Path, Any]) -> dict[str, Any]:
    """Return the merge patch of a GpuPool's spec that sets these values, given by their paths."""
    spec: dict[str, Any] = {}
    for (*part, key), value in changed.items():
        (spec.setdefault(part[0], {}) if part else spec)[key] = msgspec.to_builtins(value)
    return spec
