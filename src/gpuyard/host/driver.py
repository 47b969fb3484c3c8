"""Finds the NVIDIA driver: its kernel module and its files."""

import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from gpuyard.host.root import Root
from gpuyard.model.problems import KernelModule

# On the host, in a driver container, and where GKE and some clouds unpack it.
ROOTS = ("/", "/run/nvidia/driver", "/usr/local/nvidia", "/home/kubernetes/bin/nvidia")

_MULTIARCH = f"{platform.machine()}-linux-gnu"
_LIBRARY_DIRECTORIES = tuple(
    f"{prefix}/{directory}{below}"
    for prefix in ("/usr", "")
    for directory in (f"lib/{_MULTIARCH}", "lib64")
    for below in ("", "/nvidia/current", "/vdpau")
)
_PROGRAM_DIRECTORIES = ("/usr/bin", "/bin", "/usr/sbin", "/sbin")
_PROGRAMS = (
    "nvidia-smi",
    "nvidia-debugdump",
    "nvidia-persistenced",
    "nvidia-cuda-mps-control",
    "nvidia-cuda-mps-server",
    "nvidia-imex",
    "nvidia-imex-ctl",
)
# What tells the graphics and OpenCL loaders of the driver, and where each belongs in a container.
_DATA_DIRECTORIES = ("/etc", "/usr/share", "/share")
_DATA = {
    "glvnd/egl_vendor.d/10_nvidia.json": "/usr/share",
    "vulkan/icd.d/nvidia_icd.json": "/etc",
    "vulkan/implicit_layer.d/nvidia_layers.json": "/etc",
    "OpenCL/vendors/nvidia.icd": "/etc",
    "nvidia/nvoptix.bin": "/usr/share",
}
_FIRMWARE_DIRECTORIES = ("/usr/lib/firmware", "/lib/firmware", "/firmware")
_NVIDIA_LIBRARY = re.compile(r"lib(nv|cuda|\w+_nvidia|GLX_indirect)")
# These ship with the driver, under version numbers of their own.
_UNVERSIONED_LIBRARY = re.compile(r"libnvidia-(nvvm70|egl-\w+)\.so\.")


class DriverFiles(Struct, frozen=True, kw_only=True):
    """The user-space half of one driver version. Paths are the node's, with links resolved."""

    root: str
    version: str
    # The file behind each name that a program may load.
    libraries: dict[str, str]
    # Programs and data, by their path in a container.
    others: dict[str, str]
    # The links through which the libraries were found.
    links: tuple[str, ...]

    def paths(self) -> list[str]:
        return sorted({*self.libraries.values(), *self.others.values(), *self.links})


def kernel_module(root: Root) -> KernelModule | None:
    banner = root.read("/proc/driver/nvidia/version").partition("\n")[0]
    version = re.search(r"\s(\d{3,}\.\d+(?:\.\d+)?)(?:\s|$)", banner)
    return KernelModule(version[1], "Open Kernel Module" in banner) if version else None


def find_driver(machine: Path, driver_root: str | None = None) -> DriverFiles | None:
    """The driver files that match the loaded module, or else the first that there are."""
    root = Root(machine)
    module = kernel_module(root)
    found = [
        (directory, version)
        for directory in ((driver_root,) if driver_root else ROOTS)
        if (version := _version(Root(root.locate(directory))))
    ]
    if not found:
        return None
    directory, version = next((f for f in found if module and f[1] == module.version), found[0])
    return _files(root, root.resolve(directory), version)


def _version(tree: Root) -> str | None:
    """The version that the loader would pick: files of older ones are often left beside it."""
    for directory in _LIBRARY_DIRECTORIES:
        library = tree.locate(f"{directory}/libnvidia-ml.so.1")
        version = re.fullmatch(r"libnvidia-ml\.so\.(\d+\.[\d.]+)", library.name)
        if version and library.is_file():
            return version[1]
    return None


def _files(root: Root, directory: str, version: str) -> DriverFiles:
    tree = Root(root / directory)
    prefix = directory.rstrip("/")
    libraries: dict[str, str] = {}
    links = []
    for path, file in _libraries(tree, version):
        libraries.setdefault(os.path.basename(path), prefix + file)
        if path != file:
            links.append(prefix + path)
    others: dict[str, str] = {}
    for path, container_path in _other_candidates(tree, version):
        if (tree / (file := tree.resolve(path))).is_file():
            others.setdefault(container_path, prefix + file)
    return DriverFiles(
        root=directory, version=version, libraries=libraries, others=others, links=tuple(links)
    )


def _libraries(tree: Root, version: str) -> Iterator[tuple[str, str]]:
    """By pattern rather than by list, so that a new driver's new libraries come along."""
    suffix = f".so.{version}"
    for directory in dict.fromkeys(map(tree.resolve, _LIBRARY_DIRECTORIES)):
        for name in tree.names(directory):
            if not (name.endswith(suffix) or _NVIDIA_LIBRARY.match(name)):
                continue
            file = tree.resolve(f"{directory}/{name}")
            ours = file.endswith(suffix) or _UNVERSIONED_LIBRARY.match(os.path.basename(file))
            if ours and (tree / file).is_file():
                yield f"{directory}/{name}", file


def _other_candidates(tree: Root, version: str) -> Iterator[tuple[str, str]]:
    for directory in _PROGRAM_DIRECTORIES:
        for name in _PROGRAMS:
            yield f"{directory}/{name}", f"/usr/bin/{name}"
    for directory in _DATA_DIRECTORIES:
        for name, home in _DATA.items():
            yield f"{directory}/{name}", f"{home}/{name}"
    for directory in _FIRMWARE_DIRECTORIES:
        folder = tree.resolve(f"{directory}/nvidia/{version}")
        for name in tree.names(folder):
            yield f"{folder}/{name}", f"/lib/firmware/nvidia/{version}/{name}"
