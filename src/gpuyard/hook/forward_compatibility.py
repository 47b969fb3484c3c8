"""Decides, by NVIDIA's rules, whether a container uses its CUDA forward-compatibility libraries.

They are a newer user-space driver that the image brings, which lets a newer CUDA run on an older
kernel module. On a module that they were not made for, CUDA fails with error 803.
"""

import json
import os
import re
import struct

from gpuyard.hook.container_root import ContainerRoot, Descriptor

DIRECTORY = "/usr/local/cuda/compat"

_LIBCUDA = re.compile(r"libcuda\.so\.(\d+(?:\.\d+)+)", re.ASCII)
_MOST_FILES = 256
_ELF_64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
# Of the file's header: where the sections are, how many, and which holds their names.
_SECTION_TABLE = struct.Struct("<40xQ12xHH")
# Of a section: the offset of its name, and its own offset and size.
_SECTION = struct.Struct("<I20xQQ24x")
_NOTE_SECTION = b".note.cuda.fwd_compatibility\0"
_NOTE_OWNER = b"NVIDIA Corporation"
# The sizes of a note's owner and description.
_NOTE = struct.Struct("<II4x")
_MOST_SECTION_BYTES = 1 << 16


def usable_libraries(root: ContainerRoot, driver_version: str) -> list[str]:
    """The libraries in DIRECTORY if they are to replace the driver's, and otherwise none."""
    try:
        names = root.names(DIRECTORY, _MOST_FILES)
        (libcuda,) = filter(None, map(_LIBCUDA.fullmatch, names))
        branches = _supported_branches(root.open(f"{DIRECTORY}/{libcuda[0]}"))
    except (OSError, ValueError, OverflowError, RecursionError, struct.error):
        return []  # There is no such libcuda, there are several, or it is damaged.
    if not replaces_driver(libcuda[1], branches, driver_version):
        return []
    libraries = [name for name in names if ".so" in name and root.is_file(f"{DIRECTORY}/{name}")]
    # Without this name, the driver's libcuda would be loaded with the image's other libraries.
    return libraries if "libcuda.so.1" in libraries else []


def replaces_driver(version: str, branches: list[object] | None, driver_version: str) -> bool:
    """Whether a compatibility library replaces a driver. Older libraries name no `branches`."""
    own, driver = ([int(part) for part in each.split(".")] for each in (version, driver_version))
    if branches is None:
        return own[0] > driver[0]
    return driver[0] in branches and own > driver


def _supported_branches(library: Descriptor) -> list[object] | None:
    """The driver branches in the library's ELF note, or None if it has no such note."""
    note = _note_section(library)
    if not note:
        return None
    owner_size, description_size = _NOTE.unpack_from(note)
    if note[_NOTE.size : _NOTE.size + owner_size].rstrip(b"\0") != _NOTE_OWNER:
        return None
    start = _NOTE.size + owner_size + -owner_size % 4
    # NVIDIA's toolkit reads the keys in any letter case.
    match json.loads(note[start : start + description_size].strip(b"\0").decode().lower()):
        case {"driver": list(branches)}:
            return branches
        case _:
            return []


def _note_section(library: Descriptor) -> bytes:
    def read(offset: int, size: int) -> bytes:
        return os.pread(library.number, min(size, _MOST_SECTION_BYTES), offset)

    header = read(0, _SECTION_TABLE.size)
    if not header.startswith(_ELF_64_LITTLE_ENDIAN):
        raise ValueError("not a 64-bit ELF file")
    table_at, count, names_index = _SECTION_TABLE.unpack(header)
    sections = list(_SECTION.iter_unpack(read(table_at, count * _SECTION.size)))
    if names_index >= len(sections):
        return b""
    names = read(*sections[names_index][1:])
    for name_at, offset, size in sections:
        if names.startswith(_NOTE_SECTION, name_at):
            return read(offset, size)
    return b""
