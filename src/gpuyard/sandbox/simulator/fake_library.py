"""Finds the fake NVML or CUDA library for a name, as the dynamic loader would find its file."""

from __future__ import annotations

import os

from . import elf
from .store import Store

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    Function = Callable[..., object]

_loaded: dict[str, FakeLibrary] = {}


class FakeLibrary:
    """An object that behaves like a `ctypes.CDLL`, and whose functions are written in Python."""

    def __init__(self, name: str, look_up: Callable[[str], Function | None]) -> None:
        self._name = name
        self._look_up = look_up

    def __getitem__(self, symbol: str) -> Function:
        function = (lambda: 1) if symbol == "gpuyardSimulated" else self._look_up(symbol)
        if function is None:
            raise AttributeError(f"{self._name}: undefined symbol: {symbol}")
        return function

    def __getattr__(self, symbol: str) -> Function:
        function = self.__dict__[symbol] = self[symbol]
        return function


def find(name: str, search_path: str) -> FakeLibrary | None:
    """Returns the fake library for `name`, or None if that is not a simulated machine's file.

    Once loaded, a library stays what it was, whatever happens to its file.
    """
    if name in _loaded:
        return _loaded[name]
    places = [name] if "/" in name else [f"{d}/{name}" for d in search_path.split(":") if d]
    path = next((os.path.realpath(place) for place in places if os.path.exists(place)), "")
    version = elf.simulated_version(path)
    store = _store_above(path) if version else None
    if version is None or store is None:
        return None
    if path not in _loaded:
        if os.path.basename(path).startswith("libcuda"):
            from .cuda import Cuda

            _loaded[path] = FakeLibrary(path, Cuda(store, version).function)
        else:
            from .nvml.library import Nvml

            _loaded[path] = FakeLibrary(path, Nvml(store, version).function)
    return _loaded.setdefault(name, _loaded[path])


def _store_above(path: str) -> Store | None:
    while path != "/":
        path = os.path.dirname(path)
        if (store := Store(path)).exists():
            return store
    return None
