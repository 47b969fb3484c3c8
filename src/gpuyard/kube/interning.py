"""Interning: cached objects share their equal parts, such as a pod spec, to save memory."""

from typing import Any, TypeVar

from msgspec import Struct
from msgspec.msgpack import encode
from msgspec.structs import asdict

T = TypeVar("T")

# Similar objects are listed together, so a small table finds nearly all equal parts.
_REMEMBERED = 4096
_SHARED = (str, tuple, dict, Struct)


class Interner:
    """A callable that returns an equal value, built where possible from parts of earlier values.

    Never modify a returned value or a dict in it, because many objects may share it.
    """

    def __init__(self) -> None:
        self._recent: dict[object, Any] = {}
        self._older: dict[object, Any] = {}

    def __call__(self, value: T) -> T:
        if not isinstance(value, _SHARED):
            return value
        # Dicts cannot be hashed, nor can structs that hold one, so the encoding is hashed.
        key = value if isinstance(value, str) else hash(encode(value))
        found: T | None = self._recent.get(key)
        if found is not None and found == value:
            return found
        found = self._older.get(key)
        if found is None or found != value:
            found = value if key is value else self._rebuilt(value)
        if len(self._recent) >= _REMEMBERED:
            self._older, self._recent = self._recent, {}
        self._recent[key] = found
        return found

    def _rebuilt(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self, value))
        if isinstance(value, dict):
            return {self(key): self(each) for key, each in value.items()}
        return type(value)(**{name: self(each) for name, each in asdict(value).items()})
