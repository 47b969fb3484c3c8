"""A pool's spec as settings that can be checked, compared and patched."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from gpuyard.api.pool import PROVIDER_PARTS, PoolSpec
from gpuyard.errors import UsageError
from gpuyard.model.pool import mistakes, name_mistake

# The keys that lead to a setting from `spec`.
Path = tuple[str, ...]

# The cloud's groups are made from all the others.
ADJUSTABLE = {"min", "max", "scaler", "priority", "idleTimeout", "bootTimeout", "retry"}


def check_name(name: str) -> None:
    if mistake := name_mistake(name):
        raise UsageError(f"{name!r} cannot be the name of a pool: {mistake}")


def check(spec: PoolSpec) -> None:
    if found := [str(each) for each in mistakes(spec)]:
        raise UsageError("\n".join(found))


def of(spec: PoolSpec) -> dict[Path, Any]:
    """Defaults included."""
    found = _fields(spec, ())
    for part in PROVIDER_PARTS:
        if found.pop((part,)) is not None:
            found |= _fields(getattr(spec, part), (part,))
    return found


def _fields(struct: msgspec.Struct, path: Path) -> dict[Path, Any]:
    fields = msgspec.structs.fields(struct)
    return {(*path, each.encode_name): getattr(struct, each.name) for each in fields}


def changes(old: PoolSpec, new: PoolSpec) -> dict[Path, Any]:
    """The settings of `new` that differ, by more than the order of a list."""
    before = {path: _unordered(value) for path, value in of(old).items()}
    return {path: v for path, v in of(new).items() if before.get(path) != _unordered(v)}


def _unordered(value: object) -> object:
    return set(value) if isinstance(value, tuple) else value


def patch(changed: Mapping[Path, Any]) -> dict[str, Any]:
    spec: dict[str, Any] = {}
    for (*part, key), value in changed.items():
        (spec.setdefault(part[0], {}) if part else spec)[key] = msgspec.to_builtins(value)
    return spec


def told(spec: PoolSpec, paths: Iterable[Path]) -> str:
    """Such as `max 3, spot true`."""
    values = of(spec)
    return ", ".join(
        f"{'.'.join(path)} {msgspec.json.encode(values.get(path)).decode()}" for path in paths
    )
