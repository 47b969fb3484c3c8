"""Builds the container images of every node from this machine's files, with no registry."""

import hashlib
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gpuyard.sandbox import busybox, cache, libraries
from gpuyard.sandbox.images import archive, python
from gpuyard.sandbox.images.archive import (
    Directory,
    Entry,
    File,
    Image,
    Symlink,
    write_archive,
    write_layer,
)
from gpuyard.sandbox.programs import Programs

__all__ = [
    "BUSYBOX",
    "PATH",
    "PAUSE",
    "Directory",
    "File",
    "Image",
    "Images",
    "Symlink",
    "build",
    "busybox_layer",
    "write_archive",
]

BUSYBOX = "gpuyard.local/busybox:1"
PAUSE = "gpuyard.local/pause:1"
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

# The first process of a namespace ignores signals that it has no handler for, and a shell runs
# its handlers during `wait` but not during a command.
_PAUSE = "trap 'exit 0' TERM INT; while :; do sleep 2147483647 & wait; done"
_RECIPE = {
    module.__name__: Path(str(module.__file__)) for module in (archive, busybox, libraries, python)
}


@dataclass(frozen=True)
class Images:
    """The built images: their archives, and the reference of gpuyard's own image."""

    archives: list[Path]
    """Tars for `ctr images import`. They stay in the cache at least until this process ends."""
    gpuyard: str
    """The reference of the image that holds this Python and this gpuyard."""


def build(programs: Programs) -> Images:
    """Builds the busybox, pause and gpuyard images, unless the cache has the same content."""
    base = _digest("", _RECIPE | {__name__: Path(__file__), "busybox": programs.path("busybox")})
    sources = python.runtime_sources()
    runtime = _digest(base + sys.version, sources)
    package = python.package_files()
    tag = _digest(runtime, package)
    reference = f"gpuyard.local/gpuyard:{tag}"

    def write_base(folder: Path) -> None:
        layers = [busybox_layer(programs)]
        write_archive(
            folder / "busybox.tar",
            Image(BUSYBOX, layers, command=["sh"], env={"PATH": PATH}),
            Image(PAUSE, layers, ["/bin/sh", "-c", _PAUSE], env={"PATH": PATH}, user="65535:65535"),
        )

    def write_runtime(folder: Path) -> None:
        write_layer(folder / "layer.tar", busybox_layer(programs) | python.runtime_layer(sources))

    def write_gpuyard(folder: Path) -> None:
        lower = cache.entry("images/python", runtime, write_runtime, keep=3) / "layer.tar"
        env = {"PATH": PATH, "PYTHONPATH": f"{python.PACKAGE}/sandbox/simulator/hook"}
        layers = (lower, python.package_layer(package))
        write_archive(folder / "gpuyard.tar", Image(reference, layers, command=["sh"], env=env))

    archives = [
        cache.entry("images/busybox", base, write_base, keep=8) / "busybox.tar",
        cache.entry("images/gpuyard", tag, write_gpuyard, keep=8) / "gpuyard.tar",
    ]
    return Images(archives, reference)


def busybox_layer(programs: Programs) -> dict[str, Entry]:
    """Returns the files of the busybox image, as a base layer for other images."""
    program = programs.path("busybox")
    return {
        **{f"/bin/{applet}": Symlink("busybox") for applet in busybox.applets(program)},
        "/bin/busybox": program,
        "/etc/group": File(busybox.GROUP),
        "/etc/passwd": File(busybox.PASSWD),
        "/root": Directory(0o700),
        "/run": Directory(),
        "/tmp": Directory(0o1777),
        "/usr/bin/env": Symlink("../../bin/busybox"),
        "/var/run": Symlink("../run"),
    }


def _digest(seed: str, files: Mapping[str, Path | bytes]) -> str:
    digest = hashlib.sha256(seed.encode())
    for name, file in sorted(files.items()):
        content = file if isinstance(file, bytes) else python.loaded_part(file)
        digest.update(f"\0{name}\0{len(content)}\0".encode())
        digest.update(content)
    return digest.hexdigest()[:16]
