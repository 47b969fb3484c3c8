"""Builds ELF shared objects that have a name and no code, and that a real loader accepts."""

import os
import struct

MARKER = b"gpuyard simulated driver "

_MACHINES = {"x86_64": 62, "aarch64": 183}
_HEADER, _SEGMENT, _SYMBOL = 64, 56, 24  # sizes
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_DT_NULL, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT = 0, 4, 5, 6, 10, 11
_DT_SONAME = 14
_ET_DYN, _READ_WRITE = 3, 6


def shared_object(soname: str, version: str, machine: str) -> bytes:
    """Returns an empty shared object that is marked as part of a simulated driver."""
    strings = b"\0%s\0%s%s\0" % (soname.encode(), MARKER, version.encode())
    hashes = struct.pack("<4I", 1, 1, 0, 0)  # one empty bucket, for the null symbol
    symbols_at = _HEADER + 3 * _SEGMENT
    hashes_at = symbols_at + _SYMBOL
    dynamic_at = hashes_at + len(hashes)
    strings_at = dynamic_at + 7 * 16
    dynamic = struct.pack(
        "<14Q",
        *(_DT_SONAME, 1),
        *(_DT_HASH, hashes_at),
        *(_DT_STRTAB, strings_at),
        *(_DT_STRSZ, len(strings)),
        *(_DT_SYMTAB, symbols_at),
        *(_DT_SYMENT, _SYMBOL),
        *(_DT_NULL, 0),
    )
    header = struct.pack(
        "<16sHHIQQQIHHHHHH",
        b"\x7fELF\x02\x01\x01",  # 64 bits, little-endian, version 1
        *(_ET_DYN, _MACHINES[machine], 1),
        *(0, _HEADER, 0, 0),  # entry point, segments, sections, flags
        *(_HEADER, _SEGMENT, 3, 64, 0, 0),
    )
    segments = (
        _segment(_PT_LOAD, 0, strings_at + len(strings), 0x10000)
        + _segment(_PT_DYNAMIC, dynamic_at, len(dynamic), 8)
        + _segment(_PT_GNU_STACK, 0, 0, 16)  # without it, glibc wants an executable stack
    )
    return header + segments + bytes(_SYMBOL) + hashes + dynamic + strings


def _segment(kind: int, at: int, size: int, alignment: int) -> bytes:
    return struct.pack("<II6Q", kind, _READ_WRITE, at, at, at, size, size, alignment)


def simulated_version(path: str) -> str | None:
    """Returns the driver version of a simulated library file, or None for a real library."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return None
    with open(path, "rb") as file:
        _, marked, rest = file.read(1024).partition(MARKER)
    return rest.partition(b"\0")[0].decode() if marked else None
