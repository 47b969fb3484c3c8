"""Stores once what many cached objects have in common: a pod's spec, a node's labels, a word."""

from typing import Any, TypeVar

from msgspec import Struct
from msgspec.msgpack import encode
from msgspec.structs import asdict

T = TypeVar("T")

# Objects that are alike are listed together, so a short memory finds nearly all of them.
_REMEMBERED = 4096
_SHARED = (str, tuple, dict, Struct)


class Interner:
    """Gives back an equal value whose parts are, where possible, those of earlier values.

    Nobody may change such a part, dicts included: it belongs to many objects.
    """

    def __init__(self) -> None:
        self._recent: dict[object, Any] = {}
        self._older: dict[object, Any] = {}

    def __call__(self, value: T) -> T:
        if not isinstance(value, _SHARED):
            return value
        # Dicts have no hash, and neither has what holds one.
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
