"""The parts of a CUDA image that decide which libcuda a program loads."""

import json
import platform
import shutil
import struct
import subprocess

from gpuyard.sandbox.simulator import elf

COMPAT = "/usr/local/cuda/compat"
LDCONFIG = shutil.which("ldconfig", path="/sbin:/usr/sbin:/usr/bin")


def library(soname, version="1"):
    return elf.shared_object(soname, version, platform.machine())


def compat_libcuda(version, branches=None, *, description=None, owner=b"NVIDIA Corporation"):
    """A libcuda that a loader accepts, with the ELF note that names the driver branches for it."""
    content = library("libcuda.so.1", version)
    if branches is None and description is None:
        return content
    description = description or json.dumps({"format": 1, "driver": branches}).encode() + b"\0"
    owner += b"\0"
    note = struct.pack("<III", len(owner), len(description), 1)
    note += owner + bytes(-len(owner) % 4) + description
    names = b"\0.shstrtab\0.note.cuda.fwd_compatibility\0"
    section = struct.Struct("<II16xQQ24x").pack
    table = bytes(64) + section(1, 3, len(content), len(names))
    table += section(11, 7, len(content) + len(names), len(note))
    patched = bytearray(content + names + note + table)
    struct.pack_into("<Q", patched, 40, len(patched) - len(table))
    struct.pack_into("<HH", patched, 60, 3, 1)
    return bytes(patched)


def compat_folder(version, branches=None):
    """Files, and links as strings, by their path in the image, as NVIDIA's package has them."""
    jit = "libnvidia-ptxjitcompiler.so"
    return {
        f"{COMPAT}/libcuda.so.{version}": compat_libcuda(version, branches),
        f"{COMPAT}/libcuda.so.1": f"libcuda.so.{version}",
        f"{COMPAT}/libcuda.so": "libcuda.so.1",
        f"{COMPAT}/{jit}.{version}": library(f"{jit}.1", version),
        f"{COMPAT}/{jit}.1": f"{jit}.{version}",
    }


def write_files(root, files):
    for name, content in files.items():
        path = root / name.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(content) if isinstance(content, str) else path.write_bytes(content)
    return root


def build_cache(root, *directories, format="new"):
    """The cache that glibc's own `ldconfig` makes of `directories` under `root`."""
    (root / "etc").mkdir(exist_ok=True)
    arguments = ["-r", root, "-i", "-X", "-c", format, "-f", "/none", *directories]
    subprocess.run([LDCONFIG, *arguments], check=True, capture_output=True)
    return (root / "etc/ld.so.cache").read_bytes()


def listed(cache_file):
    """What glibc's own `ldconfig -p` reads in a cache: name, attributes and path, in order."""
    printed = subprocess.run([LDCONFIG, "-p", "-C", cache_file], check=True, capture_output=True)
    lines = printed.stdout.decode(errors="replace").splitlines()
    entries = (line.strip().partition(" => ") for line in lines if line.startswith("\t"))
    return [(*head.split(" ", 1), path) for head, _, path in entries]
