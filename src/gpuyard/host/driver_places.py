"""Where operating systems, driver containers and clouds keep the NVIDIA driver's libraries."""

import itertools
import platform
import posixpath
import re
from collections.abc import Iterator

from msgspec import Struct

from gpuyard.host.root import Root

CONTAINER_ROOT = "/run/nvidia/driver"
ROOTS = (
    "/",
    CONTAINER_ROOT,
    "/usr/local/nvidia",
    "/home/kubernetes/bin/nvidia",  # GKE
    "/usr/local/glibc",  # Talos
    "/usr/local",  # Talos
    "/run/opengl-driver",  # NixOS
    "/usr/bin/lib64",  # AKS before May 2025
)

_MULTIARCH = f"{platform.machine()}-linux-gnu"
# Groups of library directories below a root. A driver may be spread over the directories of one
# group, but is never taken from two groups, since /usr/lib holds the 32-bit libraries where there
# is a /usr/lib64.
_LIBRARY_FOLDERS = (
    tuple(
        f"{prefix}/{folder}{below}"
        for prefix in ("/usr", "")
        for folder in (f"lib/{_MULTIARCH}", "lib64")
        for below in ("", "/nvidia/current", "/vdpau")
    ),
    ("/usr/lib", "/usr/lib/vdpau"),
    ("/lib", "/lib/vdpau"),
    ("/usr/lib/nvidia/tesla",),  # Bottlerocket
    ("", "/vdpau"),
)
_ELF_32_BIT = b"\x7fELF\x01"


class DriverLocation(Struct, frozen=True):
    """The location and version of an installed driver.

    `root` is a path on the node, and `folders` are the library directories below `root`.
    """

    root: str
    folders: tuple[str, ...]
    version: str


def find_places(machine: Root, driver_root: str | None) -> Iterator[DriverLocation]:
    """Yields the drivers on the node, the likeliest first. `driver_root` limits the search."""
    loader_folders = _loader_folders(machine, "/etc/ld.so.conf", set())
    for directory in (driver_root,) if driver_root else itertools.chain(ROOTS, loader_folders):
        if place := _place_under(machine, directory):
            yield place


def resolve_file(machine: Root, root: str, path: str) -> str | None:
    """Returns the node's path of the file at `path` below `root`, with all links resolved.

    An absolute link in a driver container starts from that container's root. An absolute link in a
    plain directory, such as NixOS's, starts from the node's root. Returns None if there is no such
    file.
    """
    prefix = root.rstrip("/")
    inside = prefix + Root(machine / root).resolve(path)
    if (machine / inside).is_file():
        return inside
    if root in ("/", CONTAINER_ROOT):
        return None
    outside = machine.resolve(prefix + path)
    return outside if (machine / outside).is_file() else None


def names_in(machine: Root, root: str, folder: str) -> list[str]:
    """Lists `folder` below `root`, following links as `resolve_file` does."""
    tree = Root(machine / root)
    if (names := tree.names(tree.resolve(folder))) or root in ("/", CONTAINER_ROOT):
        return names
    return machine.names(machine.resolve(root + folder))


def _place_under(machine: Root, directory: str) -> DriverLocation | None:
    """Returns the driver below `directory`, if any.

    The version is that of the library that the loader would pick, since files of older versions are
    often left beside it.
    """
    root = machine.resolve(directory)
    if not (machine / root).is_dir():
        return None
    for folders in _LIBRARY_FOLDERS:
        for folder in folders:
            file = resolve_file(machine, root, f"{folder}/libnvidia-ml.so.1") or ""
            version = re.search(r"/libnvidia-ml\.so\.(\d+\.[\d.]+)$", file)
            if version and not _is_32_bit(machine, file):
                return _follow_links(machine, DriverLocation(root, folders, version[1]), file)
    return None


def _follow_links(machine: Root, place: DriverLocation, library: str) -> DriverLocation:
    """Returns the place that really has `library`, if the system's directories only link to it.

    Such links are often made for a few of the driver's libraries, and not for their dependencies.
    """
    folder = posixpath.dirname(library)
    if place.root != "/" or folder in map(machine.resolve, place.folders):
        return place
    root = next((each for each in ROOTS if folder.startswith(f"{each}/")), folder)
    found = _place_under(machine, root) if root != "/" else None
    return found if found and found.version == place.version else place


def _is_32_bit(machine: Root, file: str) -> bool:
    with (machine / file).open("rb") as content:
        return content.read(len(_ELF_32_BIT)) == _ELF_32_BIT


def _loader_folders(machine: Root, config: str, seen: set[str]) -> Iterator[str]:
    """Yields the directories that an ld.so.conf names, following its includes."""
    seen.add(config)
    for line in machine.read(machine.resolve(config)).splitlines():
        match line.partition("#")[0].split():
            case ["include", *patterns]:
                for pattern in patterns:
                    for file in machine.glob(posixpath.join(posixpath.dirname(config), pattern)):
                        if file not in seen:
                            yield from _loader_folders(machine, file, seen)
            case [folder] if folder.startswith("/"):
                yield folder
