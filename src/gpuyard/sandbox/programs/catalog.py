"""Lists the package that each sandbox program comes from, and checks that a program works."""

import re
import subprocess
import tomllib
from collections.abc import Callable
from pathlib import Path

import msgspec

Progress = Callable[[str, int, int], None]
"""A download callback, for any thread: the package's name, the bytes done and the total bytes."""


class Pin(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One build of a conda-forge package."""

    name: str
    version: str
    build: str
    size: int
    sha256: str
    files: tuple[str, ...]
    format: str = "conda"
    platform: str = "linux-64"


class Pins(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The content of pins.toml: the cluster's packages, and the optional tools by name."""

    cluster: tuple[Pin, ...]
    tools: dict[str, Pin]


PINS = msgspec.convert(tomllib.loads(Path(__file__).with_name("pins.toml").read_text()), Pins)

DISTRIBUTION_PACKAGES = {
    "containerd": ("bin/containerd", "bin/containerd-shim-runc-v2", "bin/ctr"),
    "busybox-static": ("bin/busybox",),
    "containernetworking-plugins": ("cni/loopback", "cni/bridge", "cni/ptp", "cni/host-local"),
}

PACKAGE_OF = {file: pin.name for pin in PINS.cluster for file in pin.files} | {
    file: package for package, files in DISTRIBUTION_PACKAGES.items() for file in files
}

_FIRST_CONTAINERD_WITH_CDI = (1, 7, 2)
_HARMLESS_ARGUMENTS = {
    "busybox": ("true",),
    "containerd-shim-runc-v2": ("-v",),
    "helm": ("version",),
    "kubectl": ("version", "--client"),
}


def defect(path: Path) -> str | None:
    """Says why a program is unusable, such as "is missing". Returns None if the program works."""
    if not path.is_file():
        return "is missing"
    if path.parent.name == "lib":
        return None  # Running the program that links it is the test.
    command = [str(path), *_HARMLESS_ARGUMENTS.get(path.name, ("--version",))]
    try:
        ran = subprocess.run(
            command, input="", capture_output=True, text=True, errors="replace", env={}, timeout=60
        )
    except OSError as error:
        return f"does not run ({error.strerror})"
    except subprocess.TimeoutExpired:
        return "does not answer"
    if ran.returncode != 0:
        return f"does not run ({last_line(ran.stderr) or f'exit status {ran.returncode}'})"
    if path.name == "containerd":
        return _lacks_cdi(ran.stdout)
    if path.name == "busybox" and _is_dynamic(path):
        return "is not statically linked"
    return None


def last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2]


def _lacks_cdi(banner: str) -> str | None:
    version = re.search(r"(\d+)\.(\d+)\.(\d+)", banner)
    if version is None:
        return "does not report its version"
    if tuple(map(int, version.groups())) < _FIRST_CONTAINERD_WITH_CDI:
        return f"is version {version[0]}, and CDI needs 1.7.2 or newer"
    return None


def _is_dynamic(path: Path) -> bool:
    # The loader's name follows the program headers, at the very start of the file.
    with path.open("rb") as file:
        return b"/ld-" in file.read(4096)
