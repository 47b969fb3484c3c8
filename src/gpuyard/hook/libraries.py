"""Tells a container's dynamic loader, glibc's or musl's, where the driver's libraries are."""

import errno
import os

from gpuyard.hook import forward_compatibility, ldcache
from gpuyard.hook.container_root import ContainerRoot

# It sorts before the image's own files, so that a later run of `ldconfig` makes the same choice.
_COMPATIBILITY_CONFIG = "/etc/ld.so.conf.d/00-gpuyard-cuda-compat.conf"
_MUSL_DEFAULT_PATH = b"/lib:/usr/local/lib:/usr/lib"
_MOST_MUSL_PATH_BYTES = 1 << 16


def update_cache(root: ContainerRoot, directory: str, names: list[str], compat: list[str]) -> None:
    """Make the cache lead to the driver's libraries in `directory`, whatever it held for `names`.

    `compat` are the image's forward-compatibility libraries that go before the driver's.
    """
    paths = _by_name(directory, names) | _by_name(forward_compatibility.DIRECTORY, compat)
    try:
        cache = root.read(ldcache.PATH, ldcache.MOST_BYTES)
    except OSError as error:
        # The loader can use a cache that is huge or on a volume, so the image's entries must stay.
        if error.errno in (errno.EFBIG, errno.EXDEV):
            raise
        cache = b""
    root.write(ldcache.PATH, ldcache.with_libraries(cache, paths, os.uname().machine))
    if compat:
        root.write(_COMPATIBILITY_CONFIG, f"{forward_compatibility.DIRECTORY}\n".encode())


def update_musl_path(root: ContainerRoot, directory: str) -> None:
    """Add `directory` to the search path of musl's loader, which reads no cache."""
    loader = f"ld-musl-{os.uname().machine}"
    if not root.is_file(f"/lib/{loader}.so.1"):
        return
    path_file = f"/etc/{loader}.path"
    try:
        searched = root.read(path_file, _MOST_MUSL_PATH_BYTES).rstrip()
    except FileNotFoundError:
        searched = _MUSL_DEFAULT_PATH
    root.write(path_file, searched + f"\n{directory}\n".encode())


def _by_name(directory: str, names: list[str]) -> dict[bytes, bytes]:
    """Paths by the names that `ldconfig` would list: libcuda.so.1, but not libcuda.so.580.95.05."""
    with_soname = {name.rpartition(".")[0] for name in names if name.count(".") == 2}
    return {
        os.fsencode(name): os.fsencode(f"{directory}/{name}")
        for name in names
        if name.count(".") <= 2 or ".".join(name.split(".")[:2]) not in with_soname
    }
