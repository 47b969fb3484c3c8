"""Whether the container runtime gives GPUs to pods that ask for none. It only reads."""

import tomllib
from collections.abc import Iterator, Mapping
from typing import Any

from gpuyard.host.root import Root

# For each runtime, its file and the folders of files that override it. The distributions that bring
# their own come first, as a containerd beside theirs serves no pods.
_RUNTIMES = (
    ("/var/snap/microk8s/current/args/containerd.toml",),
    ("/var/lib/rancher/k3s/agent/etc/containerd/config.toml",),
    ("/var/lib/rancher/rke2/agent/etc/containerd/config.toml",),
    ("/etc/crio/crio.conf", "/etc/crio/crio.conf.d"),
    ("/etc/containerd/config.toml", "/etc/containerd/conf.d"),
)
_TOOLKIT = "/etc/nvidia-container-runtime/config.toml"
_OBEYS_VARIABLE = "accept-nvidia-visible-devices-envvar-when-unprivileged"


def nvidia_default_runtime(root: Root) -> str:
    """The file that makes NVIDIA's runtime the default, while it obeys NVIDIA_VISIBLE_DEVICES."""
    for file, *folders in _RUNTIMES:
        paths = [file, *(f"{folder}/{name}" for folder in folders for name in root.names(folder))]
        if found := {path: each for path in paths if (each := _read(root, path))}:
            return _culprit(found) if _read(root, _TOOLKIT).get(_OBEYS_VARIABLE, True) else ""
    return ""


def _culprit(files: Mapping[str, Mapping[str, Any]]) -> str:
    where = default = ""
    runtimes: dict[str, object] = {}
    for path, settings in files.items():
        # The tables' names differ from one version of the format to the next, and the keys do not.
        for key, value in _entries(settings):
            if key in ("default_runtime_name", "default_runtime") and isinstance(value, str):
                where, default = path, value
            elif key == "runtimes" and isinstance(value, dict):
                runtimes |= value
    programs = (
        value
        for key, value in _entries(runtimes.get(default))
        if key in ("BinaryName", "runtime_path")
    )
    return where if any("nvidia" in str(each) for each in (default, *programs)) else ""


def _entries(table: object) -> Iterator[tuple[str, object]]:
    if isinstance(table, dict):
        for key, value in table.items():
            yield key, value
            yield from _entries(value)


def _read(root: Root, path: str) -> dict[str, Any]:
    try:
        return tomllib.loads(root.read(root.resolve(path)))
    except (ValueError, RecursionError):
        return {}
