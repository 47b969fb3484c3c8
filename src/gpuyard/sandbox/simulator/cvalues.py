"""Reading and writing the ctypes values that a caller passes to a C function."""

from __future__ import annotations

import ctypes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_BYREF = type(ctypes.byref(ctypes.c_int()))


def is_pointer(argument: object) -> bool:
    return argument is None or isinstance(argument, _BYREF | ctypes.Array | ctypes._Pointer)


def number(argument: Any) -> int:
    """Returns an argument as C would see it: its value, or the address that a pointer holds."""
    if isinstance(argument, int):
        return argument & 0xFFFFFFFF  # without argtypes, ctypes passes it as a C int
    if is_pointer(argument) or isinstance(argument, bytes | ctypes.c_char_p):
        return ctypes.cast(argument, ctypes.c_void_p).value or 0
    return int(argument.value or 0)


def text(argument: Any) -> str:
    return ctypes.string_at(argument).decode(errors="replace") if number(argument) else ""


def referent(argument: Any) -> Any:
    """Returns the object that a pointer points to. An array is returned as it is."""
    if isinstance(argument, ctypes._Pointer):
        return argument.contents
    return getattr(argument, "_obj", argument)


def fill(target: Any, value: Any) -> None:
    """Write a number, string, list or dictionary into a ctypes object of the same shape.

    Keys that a structure lacks are left out, so one dictionary serves all its versions.
    """
    if isinstance(value, dict):
        for name, kind, *bits in target._fields_:
            if name in value and bits:
                setattr(target, name, value[name])
            elif name in value:
                fill(kind.from_buffer(target, getattr(type(target), name).offset), value[name])
    elif isinstance(value, list):
        kind = target._type_ if isinstance(target, ctypes.Array) else type(target)
        for index, item in enumerate(value):
            fill(kind.from_address(ctypes.addressof(target) + index * ctypes.sizeof(kind)), item)
    elif isinstance(target, ctypes._Pointer):
        ctypes.c_void_p.from_address(ctypes.addressof(target)).value = value
    else:
        target.value = value.encode() if isinstance(value, str) else value
