"""Checks what a caller asks for, and turns it into a patch."""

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
    spec: dict[str, Any] = {}
    for (*part, key), value in changed.items():
        (spec.setdefault(part[0], {}) if part else spec)[key] = msgspec.to_builtins(value)
    return spec
