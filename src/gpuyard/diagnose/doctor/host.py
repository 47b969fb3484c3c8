"""The read-only checks of one machine, for `gpuyard doctor --host`."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from gpuyard.api.gpunode import OTHER_PLUGIN
from gpuyard.diagnose.doctor import findings, runtime
from gpuyard.diagnose.doctor.findings import Check, Finding
from gpuyard.host.features import host_status, with_runtime
from gpuyard.host.inspection import Inspection, inspect
from gpuyard.host.root import Root
from gpuyard.host.runtime.reader import RuntimeReader
from gpuyard.kubelet import directories


def examine(
    machine: Path = Path("/"),
    *,
    driver_root: str | None = None,
    environment: Mapping[str, str] | None = None,
) -> tuple[list[Check], Inspection]:
    """Returns the checks, and the result of calling `inspect` with the same arguments."""
    root, seen = Root(machine), inspect(machine, driver_root=driver_root, environment=environment)
    host = with_runtime(host_status(root), RuntimeReader(root).read())
    found = {
        "Driver": _driver(root, seen, secure_boot=host.secure_boot),
        "GPUs": _gpus(seen),
        "Device plugins": _plugins(root),
        "Container runtime": runtime.examine(host),
    }
    return findings.checks(found), seen


def _driver(root: Root, seen: Inspection, *, secure_boot: bool) -> Iterator[Finding]:
    if seen.problem:
        yield Finding(seen.problem.reason, seen.problem.message)
    elif secure_boot:
        yield findings.secure_boot()
    named = seen.problem and seen.problem.reason == "NouveauLoaded"
    if "nouveau" in root.names("/sys/module") and not named:
        yield Finding(
            "NouveauLoaded",
            "The nouveau module is loaded, and can take the cards before NVIDIA's driver does.",
            "Run `gpuyard host prepare`, which blacklists it, and reboot.",
        )


def _gpus(seen: Inspection) -> Iterator[Finding]:
    for gpu in seen.gpus:
        if gpu.problem and gpu.problem != seen.problem:
            yield Finding(
                gpu.problem.reason, gpu.problem.message, problem=not gpu.problem.transient
            )
        elif gpu.mig == "on" and not any(instance.slices for instance in gpu.instances):
            yield findings.no_slices(f"GPU {gpu.index}")


def _plugins(root: Root) -> Iterator[Finding]:
    for socket in sorted(directories.find(root.locate, "device-plugins").glob("nvidia*.sock")):
        yield Finding(
            OTHER_PLUGIN,
            f"Kubelet's folder has {socket.name}, the socket of another device plugin. While that "
            "runs, gpuyard leaves the GPUs alone.",
            "Move the node over with `gpuyard migrate NODE`. If that plugin is gone, delete it.",
        )
