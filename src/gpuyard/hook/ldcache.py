"""Edits glibc's /etc/ld.so.cache, so that no `ldconfig` has to run.

The file is a header, a table of entries sorted for binary search, their strings, and optional
extensions. Before glibc 2.32, `ldconfig` put a table in an older format in front of all that.
Every loader since glibc 2.2 reads the newer format alone, which is what this module writes.
"""

import bisect
import errno
import re
import struct

PATH = "/etc/ld.so.cache"
# Ten times the cache of the largest CUDA images.
MOST_BYTES = 2 << 20

_OLD_MAGIC, _OLD_HEADER_SIZE, _OLD_ENTRY_SIZE = b"ld.so-1.7.0", 16, 12
_MAGIC = b"glibc-ld.so.cache1.1"
# Magic, number of entries, size of the strings, byte order, offset of the extensions.
_HEADER = struct.Struct("<20sIIB3xI12x")
_LITTLE_ENDIAN = 2
# Flags, offsets of the name and the path, oldest kernel version, hardware capabilities.
_ENTRY = struct.Struct("<iIIIQ")
# Magic and number of sections; then each section's tag, offset and size.
_EXTENSIONS, _SECTION = struct.Struct("<II"), struct.Struct("<I4xII")
_EXTENSIONS_MAGIC = 0xEAA42174
# The section that names the glibc-hwcaps subdirectories, to which entries refer by index.
_HWCAPS_TAG = 1
# An ELF library for glibc, and its architecture.
_FLAGS = {"x86_64": 0x0303, "aarch64": 0x0A03}
_LONGEST_STRING = 4096
_TOKEN = re.compile(rb"(\d+)|(.)", re.DOTALL)

# The fields of _ENTRY, with the strings in place of their offsets.
_Entry = tuple[int, bytes, bytes, int, int]


def with_libraries(cache: bytes, libraries: dict[bytes, bytes], architecture: str) -> bytes:
    """`cache`, but with each name in `libraries` leading to its path there and nowhere else.

    What the loader would ignore as damaged is left out. Raises OSError (EFBIG) for a cache whose
    entries share their strings so often that they would not fit in memory.
    """
    flags = _FLAGS[architecture]
    entries, hwcaps = _parse(cache)
    # The file's order is descending, and bisect needs it ascending.
    kept = [it for it in reversed(entries) if not (it[0] == flags and it[1] in libraries)]
    for name, path in libraries.items():
        bisect.insort(kept, (flags, name, path, 0, 0), key=_loader_order)
    return _serialize(kept[::-1], hwcaps)


def _loader_order(entry: _Entry) -> list[tuple[int, int]]:
    """The loader compares runs of digits as numbers, and puts them after any other character."""
    tokens = _TOKEN.findall(entry[1])
    return [(1, int(digits)) if digits else (0, other[0]) for digits, other in tokens]


def _parse(cache: bytes) -> tuple[list[_Entry], list[bytes]]:
    """The entries, and the names of the glibc-hwcaps subdirectories."""
    if cache.startswith(_OLD_MAGIC):
        old_entries = int.from_bytes(cache[_OLD_HEADER_SIZE - 4 : _OLD_HEADER_SIZE], "little")
        cache = cache[_aligned(_OLD_HEADER_SIZE + old_entries * _OLD_ENTRY_SIZE, 8) :]
    if len(cache) < _HEADER.size or not cache.startswith(_MAGIC):
        return [], []
    _, count, _, _, extensions_at = _HEADER.unpack_from(cache)
    table = cache[_HEADER.size : _HEADER.size + count * _ENTRY.size]
    if len(table) != count * _ENTRY.size:
        return [], []
    string = _Strings(cache).at
    entries = [
        (flags, string(name), string(path), kernel, hwcap)
        for flags, name, path, kernel, hwcap in _ENTRY.iter_unpack(table)
    ]
    hwcaps = [string(offset) for offset in _hwcaps_offsets(cache, extensions_at)]
    return [entry for entry in entries if entry[1] and entry[2]], hwcaps


class _Strings:
    """Reads the strings of one cache, up to a total size."""

    def __init__(self, cache: bytes) -> None:
        self._cache = cache
        self._bytes_left = 2 * MOST_BYTES

    def at(self, offset: int) -> bytes:
        """The string at `offset`, or an empty one if it does not end within the file."""
        end = self._cache.find(b"\0", offset, offset + _LONGEST_STRING)
        if end < 0:
            return b""
        self._bytes_left -= end - offset
        if self._bytes_left < 0:
            raise OSError(errno.EFBIG, "Its strings are too long", PATH)
        return self._cache[offset:end]


def _hwcaps_offsets(cache: bytes, extensions_at: int) -> tuple[int, ...]:
    try:
        magic, count = _EXTENSIONS.unpack_from(cache, extensions_at)
        for index in range(count if magic == _EXTENSIONS_MAGIC else 0):
            section_at = extensions_at + _EXTENSIONS.size + index * _SECTION.size
            tag, offset, size = _SECTION.unpack_from(cache, section_at)
            if tag == _HWCAPS_TAG:
                return struct.unpack_from(f"<{size // 4}I", cache, offset)
    except struct.error:
        pass  # The loader, too, goes on without extensions that run past the end.
    return ()


def _serialize(entries: list[_Entry], hwcaps: list[bytes]) -> bytes:
    strings_at = _HEADER.size + len(entries) * _ENTRY.size
    strings = bytearray()

    def add(string: bytes) -> int:
        offset = strings_at + len(strings)
        strings.extend(string + b"\0")
        return offset

    table = b"".join(
        _ENTRY.pack(flags, add(name), add(path), kernel, hwcap)
        for flags, name, path, kernel, hwcap in entries
    )
    offsets = struct.pack(f"<{len(hwcaps)}I", *map(add, hwcaps))
    extensions_at = _aligned(strings_at + len(strings), 4)
    header = _HEADER.pack(
        _MAGIC, len(entries), len(strings), _LITTLE_ENDIAN, extensions_at if hwcaps else 0
    )
    cache = header + table + strings
    if not hwcaps:
        return cache
    offsets_at = extensions_at + _EXTENSIONS.size + _SECTION.size
    return (
        cache.ljust(extensions_at, b"\0")
        + _EXTENSIONS.pack(_EXTENSIONS_MAGIC, 1)
        + _SECTION.pack(_HWCAPS_TAG, offsets_at, len(offsets))
        + offsets
    )


def _aligned(offset: int, alignment: int) -> int:
    return offset + -offset % alignment
