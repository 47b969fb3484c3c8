"""Finds the shared libraries that a program needs in order to run under another root."""

import subprocess
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from gpuyard.errors import GpuyardError
from gpuyard.host.loader_listing import listed_libraries

# Never listed by ldd. glibc opens the first two itself, to read /etc/passwd (before 2.34) and to
# end a thread. NVIDIA's libraries, which are mounted in later, are linked against the others.
_UNLISTED = (
    "libnss_files.so.2",
    "libgcc_s.so.1",
    "libdl.so.2",
    "libm.so.6",
    "libpthread.so.0",
    "librt.so.1",
)


def closure(programs: Iterable[Path]) -> dict[str, Path]:
    """Returns the loader and libraries of `programs`, as source files by path in the new root.

    Libraries go beside libc, where the loader finds them with no cache and no search path.
    """
    try:
        # ldd fails if any one program is static, and still lists the others.
        listing = subprocess.run(["ldd", *programs], capture_output=True, text=True, timeout=120)
    except FileNotFoundError:
        raise GpuyardError(
            "The sandbox needs ldd, which is not on PATH.", "Install glibc's tools (libc-bin)."
        ) from None
    needed = listed_libraries(listing.stdout)
    if "libc.so.6" not in needed:
        raise GpuyardError(
            "This machine's programs are not linked against glibc.",
            "Run the sandbox on a distribution that uses it, such as Debian, Ubuntu or Fedora.",
        )
    home = needed["libc.so.6"].parent
    files = {str(home / name): home / name for name in _UNLISTED if (home / name).exists()}
    return files | {_place(name, home): source for name, source in needed.items()}


def _place(name: str, home: Path) -> str:
    if "/" not in name:
        return str(home / name)
    base = PurePosixPath(name).name
    # Besides the loader, only the libpython of uv's builds is named by a path: $ORIGIN/../lib.
    return name if base.startswith("ld-") else f"/usr/lib/{base}"
