"""Finds the NVIDIA driver: its kernel module and its files."""

import fnmatch
import platform
import posixpath
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from msgspec import Struct

from gpuyard.host.driver_places import (
    CONTAINER_ROOT,
    DriverLocation,
    find_places,
    names_in,
    resolve_file,
)
from gpuyard.host.root import Root
from gpuyard.model.cdi import library_directories
from gpuyard.model.problems import KernelModule

_NVIDIA_LIBRARY = re.compile(r"lib(nv|cuda|\w+_nvidia)")
# These ship with the driver, under version numbers of their own.
_UNVERSIONED_LIBRARY = re.compile(r"libnvidia-(nvvm70|egl-\w+)\.so\.")
# Programs load these by their bare `.so` name, for which many packages have no link.
_LOADED_WITHOUT_VERSION = ("libcuda", "libnvidia-opticalflow", "libnvidia-vulkan-producer")

_PROGRAM_FOLDERS = (
    *("/usr/bin", "/bin", "/usr/sbin", "/sbin", "/usr/local/bin", "/usr/local/sbin"),
    "/usr/libexec/nvidia/tesla/bin",  # Bottlerocket
    "/run/current-system/sw/bin",  # NixOS
)
_PROGRAMS = (
    "nvidia-smi",
    "nvidia-debugdump",
    "nvidia-persistenced",
    "nvidia-cuda-mps-control",
    "nvidia-cuda-mps-server",
    "nvidia-imex",
    "nvidia-imex-ctl",
    "nvidia-xconfig",
)
# GKE has `vulkan` straight under the driver's root.
_DATA_FOLDERS = ("/etc", "/usr/local/share", "/usr/share", "/share", "")
# The files that register the driver with the graphics and OpenCL loaders, each with its base
# directory in a container.
_DATA = {
    "glvnd/egl_vendor.d/10_nvidia.json": "/usr/share",
    "egl/egl_external_platform.d/*_nvidia_*.json": "/usr/share",
    "vulkan/icd.d/nvidia_icd.json": "/etc",
    f"vulkan/icd.d/nvidia_icd.{platform.machine()}.json": "/etc",
    "vulkan/icd.d/nvidia_layers.json": "/etc",
    "vulkan/implicit_layer.d/nvidia_layers.json": "/etc",
    "OpenCL/vendors/nvidia.icd": "/etc",
    "nvidia/nvoptix.bin": "/usr/share",
    "X11/xorg.conf.d/10-nvidia.conf": "/usr/share",
    "X11/xorg.conf.d/nvidia-drm-outputclass.conf": "/usr/share",
}
_FIRMWARE_FOLDERS = ("/usr/lib/firmware", "/lib/firmware", "/firmware")
# Where the X servers of Debian- and Red Hat-style systems look for modules.
_XORG_MODULES = ("/usr/lib/xorg/modules", "/usr/lib64/xorg/modules")


class DriverFiles(Struct, frozen=True, kw_only=True):
    """The user-space files of one driver version. Paths are the node's, with links resolved."""

    root: str
    version: str
    # The file behind each name that a program may load.
    libraries: dict[str, str]
    # Programs, data, and libraries that belong at one particular path, by that path in a container.
    others: dict[str, str]
    # The links through which the libraries were found.
    links: tuple[str, ...]

    def paths(self) -> list[str]:
        """Returns the node's path of every file and link of the driver."""
        return sorted({*self.libraries.values(), *self.others.values(), *self.links})


def kernel_module(root: Root) -> KernelModule | None:
    """Returns the loaded nvidia kernel module, or None if it is not loaded."""
    banner = root.read("/proc/driver/nvidia/version").partition("\n")[0]
    version = re.search(r"\s(\d{3,}\.\d+(?:\.\d+)?)(?:\s|$)", banner)
    return KernelModule(version[1], "Open Kernel Module" in banner) if version else None


def find_driver(machine: Path, driver_root: str | None = None) -> DriverFiles | None:
    """Returns the driver files that match the loaded kernel module, or else the first found.

    `machine` is where the node's root is mounted. With `driver_root`, only that directory is
    searched.
    """
    root = Root(machine)
    module = kernel_module(root)
    first = None
    for place in find_places(root, driver_root):
        if not module or place.version == module.version:
            return _files(root, place)
        first = first or place
    return _files(root, first) if first else None


def _files(root: Root, place: DriverLocation) -> DriverFiles:
    libraries: dict[str, str] = {}
    links = []
    for path, file in _libraries(root, place):
        libraries.setdefault(posixpath.basename(path), file)
        if path != file:
            links.append(path)
    for name in _LOADED_WITHOUT_VERSION:
        if target := libraries.get(f"{name}.so.{place.version}"):
            libraries.setdefault(f"{name}.so", target)
    others: dict[str, str] = {}
    for base in _bases(root, place):
        for path, container_path in _other_candidates(root, base, place):
            if container_path not in others and (found := resolve_file(root, base, path)):
                others[container_path] = found
    others |= _libraries_at_fixed_paths(root, place.version, libraries, others)
    return DriverFiles(
        root=place.root,
        version=place.version,
        libraries=libraries,
        others=others,
        links=tuple(links),
    )


def _libraries(root: Root, place: DriverLocation) -> Iterator[tuple[str, str]]:
    """Yields the path and the resolved file of each of the driver's libraries.

    Libraries are matched by pattern and not listed, so that a newer driver's libraries are found
    too.
    """
    suffix, tree = f".so.{place.version}", Root(root / place.root)
    for real, folder in {tree.resolve(each): each for each in place.folders}.items():
        for name in names_in(root, place.root, folder):
            if not (name.endswith(suffix) or _NVIDIA_LIBRARY.match(name)):
                continue
            file = resolve_file(root, place.root, f"{folder}/{name}") or ""
            if file.endswith(suffix) or _UNVERSIONED_LIBRARY.match(posixpath.basename(file)):
                yield place.root.rstrip("/") + posixpath.join(real, name), file


def _bases(root: Root, place: DriverLocation) -> list[str]:
    """Returns the directories below which the driver's programs and data may be."""
    if place.root in ("/", CONTAINER_ROOT):
        return [place.root]
    # The root may be the libraries' own folder, with the rest beside it.
    bases = [place.root, re.split(r"/lib(?:64)?(?:/|$)", place.root)[0] or "/", "/"]
    # Another driver's nvidia-smi would not run with these libraries.
    own = next(find_places(root, "/"), place)
    return [base for base in dict.fromkeys(bases) if base != "/" or own.version == place.version]


def _other_candidates(root: Root, base: str, place: DriverLocation) -> Iterator[tuple[str, str]]:
    """Yields paths below `base` where a file may be, each with its path in a container."""
    for folder in _PROGRAM_FOLDERS:
        for name in _PROGRAMS:
            yield f"{folder}/{name}", f"/usr/bin/{name}"
    for folder in _DATA_FOLDERS:
        for pattern, home in _DATA.items():
            below, like = posixpath.split(pattern)
            for name in fnmatch.filter(names_in(root, base, f"{folder}/{below}"), like):
                yield f"{folder}/{below}/{name}", f"{home}/{below}/{name}"
    for folder in _FIRMWARE_FOLDERS:
        below = f"nvidia/{place.version}"
        for name in names_in(root, base, f"{folder}/{below}"):
            yield f"{folder}/{below}/{name}", f"/lib/firmware/{below}/{name}"
    library_folders = place.folders if base == place.root else ()
    for folder in library_folders:
        yield f"{folder}/nvoptix.bin", "/usr/share/nvidia/nvoptix.bin"
    yield from _xorg_candidates(root, base, library_folders, place.version)


def _xorg_candidates(
    root: Root, base: str, library_folders: tuple[str, ...], version: str
) -> Iterator[tuple[str, str]]:
    glx = "libglxserver_nvidia.so"
    modules = (
        ("drivers", "nvidia_drv.so", "nvidia_drv.so"),
        ("extensions", f"{glx}.{version}", glx),
        ("extensions", f"{glx}.{version}", f"{glx}.{version}"),
    )
    beside = (
        f"{folder}{below}"
        for folder in library_folders
        for below in ("/nvidia/xorg", "/xorg/modules", "/xorg/modules/updates")
    )
    for folder in (*beside, *_XORG_MODULES):
        if names_in(root, base, folder):
            for kind, name, alias in modules:
                for path in (f"{folder}/{name}", f"{folder}/{kind}/{name}"):
                    yield from ((path, f"{home}/{kind}/{alias}") for home in _XORG_MODULES)


def _libraries_at_fixed_paths(
    root: Root, version: str, libraries: Mapping[str, str], others: Mapping[str, str]
) -> dict[str, str]:
    """Returns the libraries that must also be at a fixed path in a container, by that path."""
    directories = library_directories(platform.machine())
    found: dict[str, str] = {}
    if allocator := libraries.get(f"libnvidia-allocator.so.{version}"):
        found |= {f"{each}/gbm/nvidia-drm_gbm.so": allocator for each in directories}
    # Not in Debian's folder, where an image with Mesa has this name as a link to Mesa's library.
    # A mount follows links, so it would replace that library.
    if glx := libraries.get(f"libGLX_nvidia.so.{version}"):
        found[f"{directories[0]}/libGLX_indirect.so.0"] = glx
    # On GKE and NixOS, the loaders' files name their library by its whole path.
    for manifest in (file for path, file in others.items() if path.endswith(".json")):
        for path in re.findall(r'"library_path"\s*:\s*"(/[^"]+)"', root.read(manifest)):
            folder, name = posixpath.split(path)
            if name in libraries and folder not in directories:
                found[path] = libraries[name]
    return found
