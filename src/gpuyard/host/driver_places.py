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
# Below a root. One driver may be spread over a group's folders, and is never taken from two
# groups, since /usr/lib holds the 32-bit libraries where there is a /usr/lib64.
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


class Place(Struct, frozen=True):
    """A driver of one version. `root` is a path of the node, and `folders` are below it."""

    root: str
    folders: tuple[str, ...]
    version: str


def find_places(machine: Root, driver_root: str | None) -> Iterator[Place]:
    """The drivers on the node, the likeliest first. `driver_root` rules out every other place."""
    loader_folders = _loader_folders(machine, "/etc/ld.so.conf", set())
    for directory in (driver_root,) if driver_root else itertools.chain(ROOTS, loader_folders):
        if place := _place_under(machine, directory):
            yield place


def resolve_file(machine: Root, root: str, path: str) -> str | None:
    """The node's path of the file at `path` below `root`, with no links in it.

    An absolute link in a driver container means that container's root. One in a plain folder,
    such as NixOS's, means the node's.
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
    """The entries of `folder` below `root`, with links followed as by `resolve_file`."""
    tree = Root(machine / root)
    if (names := tree.names(tree.resolve(folder))) or root in ("/", CONTAINER_ROOT):
        return names
    return machine.names(machine.resolve(root + folder))


def _place_under(machine: Root, directory: str) -> Place | None:
    """By the version that the loader would pick: files of older ones are often left beside it."""
    root = machine.resolve(directory)
    if not (machine / root).is_dir():
        return None
    for folders in _LIBRARY_FOLDERS:
        for folder in folders:
            file = resolve_file(machine, root, f"{folder}/libnvidia-ml.so.1") or ""
            version = re.search(r"/libnvidia-ml\.so\.(\d+\.[\d.]+)$", file)
            if version and not _is_32_bit(machine, file):
                return _follow_links(machine, Place(root, folders, version[1]), file)
    return None


def _follow_links(machine: Root, place: Place, library: str) -> Place:
    """The place that really has `library`, if the system's own folders only link to it.

    Such links are often made for a few of the driver's libraries, and not for those that they load.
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
    """The folders that an ld.so.conf names, through its includes too."""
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
