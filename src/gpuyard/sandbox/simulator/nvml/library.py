"""Stands in for libnvidia-ml: turns C calls into calls of this package's functions."""

from __future__ import annotations

import ctypes
from functools import cache

from .. import cvalues, kernel, models
from ..store import Failure, Store
from . import activity, calls, device, events, instances, links, status, system  # noqa: F401
from .calls import Call, Export, Listing, Session, Target, require

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

    from ..schema import State

# Importing the modules above is what exports their functions.

_HANDLES = {
    "g": (calls.GPU,),
    "m": (calls.MIG_DEVICE,),
    "d": (calls.GPU, calls.MIG_DEVICE),
    "i": (calls.GPU_INSTANCE,),
    "c": (calls.COMPUTE_INSTANCE,),
}
_READERS: dict[str, Callable[[Any], Any]] = {
    "n": cvalues.number,
    "s": cvalues.text,
    "p": cvalues.referent,
}


@cache
def symbols() -> frozenset[str]:
    return frozenset([*calls.FUNCTIONS, *(key.split("(")[0] for key in models.common_answers())])


class Nvml:
    """One process's fake libnvidia-ml. `function` looks up a C symbol."""

    def __init__(self, store: Store, version: str) -> None:
        self._session = Session(store, version)

    def function(self, symbol: str) -> Callable[..., object] | None:
        def call(*arguments: Any) -> int:
            try:
                self._call(symbol, arguments)
            except Failure as failure:
                return failure.code
            return status.SUCCESS

        if symbol == "nvmlErrorString":
            return lambda code: status.MESSAGES.get(cvalues.number(code), b"Unknown Error")
        return call if symbol in symbols() else None

    def _call(self, symbol: str, arguments: Sequence[Any]) -> None:
        session, store = self._session, self._session.store
        require(session.users or symbol.startswith("nvmlInit"), status.UNINITIALIZED)
        export = calls.FUNCTIONS.get(symbol) or _from_table(arguments)
        inputs = list(zip(export.inputs, arguments, strict=False))

        def run(state: State) -> Any:
            if symbol not in ("nvmlShutdown", "nvmlEventSetFree", "nvmlSystemGetNVMLVersion"):
                system.check_module(state, session.version)
            values = [_read(state, letter, argument) for letter, argument in inputs]
            return export.function(Call(symbol, session, state), *values)

        state = store.read()
        gpus = [_gpu(state, letter, argument) for letter, argument in inputs if letter in _HANDLES]
        # Each look at the state reads its file, which would be most of what a call costs.
        if state["rules"] or any(state["cards"][gpu]["hung"] for gpu in gpus):
            state = store.admit(symbol, gpus)
        if export.writes:
            with store.edit() as state:
                result = run(state)
                _publish(store, state)
        else:
            result = run(state)
        _write([each for each in arguments[len(inputs) :] if cvalues.is_pointer(each)], result)


def _gpu(state: State, letter: str, argument: Any) -> int:
    kind, gpu, _ = calls.split(cvalues.number(argument))
    require(kind in _HANDLES[letter] and gpu < len(state["cards"]), status.INVALID_ARGUMENT)
    return gpu


def _publish(store: Store, state: State) -> None:
    # Slow to import, and most clients change nothing.
    from pathlib import Path

    from .. import driver

    kernel.publish(store, state)
    driver.update_nvidia_smi(Path(store.directory).resolve().parent, state)


def _from_table(arguments: Sequence[Any]) -> Export:
    """In the calls that a table answers, the numbers between GPU and outputs select the row."""
    selectors = next(n for n, each in enumerate([*arguments[1:], None]) if cvalues.is_pointer(each))
    return Export(device.from_table, "g" + "n" * selectors)


def _read(state: State, letter: str, argument: Any) -> Any:
    if letter in _HANDLES:
        return Target(state, cvalues.number(argument))
    return _READERS[letter](argument)


def _write(outputs: list[Any], result: Any) -> None:
    targets = [cvalues.referent(output) for output in outputs]
    if isinstance(result, Listing):
        _write_listing(targets, result)
    elif result is not None:
        values = result if isinstance(result, tuple) else (result,)
        require(all(target is not None for target in targets), status.INVALID_ARGUMENT)
        for target, value in zip(targets, values, strict=True):
            cvalues.fill(target, value)


def _write_listing(targets: list[Any], items: Listing) -> None:
    # A count before the array also tells its capacity. One after it is an output only.
    if isinstance(targets[0], ctypes.c_uint):
        count, array = targets
        fits = len(items) <= (0 if array is None else count.value)
    else:
        array, count = targets
        fits = not isinstance(array, ctypes.Array) or len(items) <= len(array)
    count.value = len(items)
    require(fits, status.INSUFFICIENT_SIZE)
    if array is not None:
        cvalues.fill(array, items)
