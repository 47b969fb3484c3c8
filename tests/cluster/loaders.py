"""Small images with a real dynamic loader, which shows what libcuda a program would get."""

import tempfile
from pathlib import Path

from gpuyard.sandbox import cache, images, libraries
from gpuyard.sandbox.programs import catalog, conda
from tests.cuda_images import COMPAT, build_cache, compat_folder, library, write_files

SYSROOT = "x86_64-conda-linux-gnu/sysroot/lib64"
# AlmaLinux 8's glibc: a real Red Hat loader, which looks in /usr/lib64 and nowhere else.
RED_HAT_GLIBC = catalog.Pin(
    name="sysroot_linux-64",
    version="2.28",
    build="h4ee821c_9",
    platform="noarch",
    size=24008591,
    sha256="c47299fe37aebb0fcf674b3be588e67e4afb86225be4b0d452c7eb75c086b851",
    files=(f"{SYSROOT}/ld-2.28.so", f"{SYSROOT}/libc-2.28.so"),
)
FIND_LIBCUDA = "LD_PRELOAD=libcuda.so.1 /ld.so --list /libc.so"
LOCKED_DOWN = {
    "runAsUser": 1000,
    "runAsNonRoot": True,
    "readOnlyRootFilesystem": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
}
# What NVIDIA's CUDA images set.
CUDA_SEARCH_PATH = "/usr/local/nvidia/lib:/usr/local/nvidia/lib64:/usr/local/cuda/lib64"


def red_hat_loader():
    fetched = cache.entry(
        "tests", "glibc-2.28", lambda into: conda.fetch([RED_HAT_GLIBC], into, lambda *_: None)
    )
    ld, libc = (fetched / file for file in RED_HAT_GLIBC.files)
    return {"/ld.so": ld, "/libc.so": libc}


def own_loader():
    """This machine's."""
    closure = libraries.closure([Path("/bin/sh")])
    files = {Path(at).name: file.resolve() for at, file in closure.items()}
    return {"/ld.so": files["ld-linux-x86-64.so.2"], "/libc.so": files["libc.so.6"]}


def compat_in_cache(version, *, format="new"):
    """A layer as vLLM's Dockerfile makes it, by running `ldconfig` on the compat folder."""
    files = compat_folder(version, [535, 580]) | {"/app/libown.so.1": library("libown.so.1")}
    with tempfile.TemporaryDirectory() as folder:
        root = write_files(Path(folder), files)
        files["/etc/ld.so.cache"] = build_cache(root, COMPAT, "/app", format=format)
    return layer(files)


def layer(files):
    """Bytes become files, and strings symbolic links."""
    kinds = {bytes: images.File, str: images.Symlink}
    return {name: kinds[type(content)](content) for name, content in files.items()}
