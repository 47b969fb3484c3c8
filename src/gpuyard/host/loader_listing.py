"""Parses the dynamic loader's list of a program's shared libraries, which `ldd` prints."""

import re
from pathlib import Path

# "\tlibc.so.6 => /lib/libc.so.6 (0x7f...)", or the path alone.
_LINE = re.compile(r"^\t(?:(?P<name>.+) => )?(?P<path>/.*) \(0x[0-9a-f]+\)$", re.MULTILINE)


def listed_libraries(listing: str) -> dict[str, Path]:
    """Returns each library's file, by the name or path under which the program asks for it.

    The loader itself is included. If a name is listed twice, the first file counts.
    """
    libraries: dict[str, Path] = {}
    for match in _LINE.finditer(listing):
        libraries.setdefault(match["name"] or match["path"], Path(match["path"]))
    return libraries
