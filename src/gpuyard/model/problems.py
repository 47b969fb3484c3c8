"""The problems that make a driver or a GPU unusable, each with its cause and next step.

These problems are found by discovery. Faults of a GPU that still answers are in `model/health.py`.
"""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.errors import GpuyardError
from gpuyard.model.hardware import PciDevice, Problem

NOT_IN_DRIVER = "GpuNotInDriver"
LOST = "GpuLost"
HUNG = "GpuNotResponding"

VALIDATING = Problem("Validating", "The CUDA check is running on a device.", transient=True)
RESETTING = Problem("Resetting", "The GPU is being reset.", transient=True)
AWAITING_RESET = Problem(
    "AwaitingReset",
    "The agent cannot read this GPU until the reset of another GPU ends.",
    transient=True,
)
SLOW_MIG_CHANGE = Problem(
    "SlowMigChange",
    "A MIG change on this GPU is taking long. Its devices are withdrawn until the change ends.",
    transient=True,
)
RELEASED = Problem(
    "DriverReleased",
    "The agent has stopped using the driver, as spec.releaseDriver or spec.maintenance asks.",
    transient=True,
)
RELEASING = Problem(
    "DriverReleasing", "The agent is closing its use of the driver.", transient=True
)
_SIGNING = (
    " Secure Boot is on, so only signed modules load: use the distribution's signed driver or a"
    " precompiled image."
)

# NVIDIA hands out PCI device IDs in order of architecture.
_FIRST_TURING = 0x1E00
_FIRST_BLACKWELL = 0x2900


class KernelModule(Struct, frozen=True):
    """The loaded `nvidia` module."""

    version: str
    open_source: bool


def driver_problem(
    cards: Sequence[PciDevice],
    module: KernelModule | None,
    library_version: str | None,
    searched: Sequence[str],
    *,
    secure_boot: bool = False,
) -> Problem | None:
    """Returns the driver's problem, as far as that is known without loading NVML.

    `searched` lists the directories in which the driver's libraries were looked for.
    """
    if cards and all(card.passed_through for card in cards):
        return Problem(
            "GpuPassedThrough",
            "Every GPU is bound to vfio-pci, for a virtual machine.",
            transient=True,
        )
    if module is None:
        problem = _no_module(cards, library_version, searched)
        return replace(problem, message=problem.message + _SIGNING) if secure_boot else problem
    if library_version is None:
        return Problem(
            "DriverFilesMissing",
            f"Kernel module {module.version} is loaded, but libnvidia-ml.so.1 is not under "
            f"{', '.join(searched)}. Install the driver's libraries, or name their directory "
            "with --driver-root.",
        )
    if library_version != module.version:
        return Problem(
            "DriverMismatch",
            f"The kernel module is {module.version} but the libraries are {library_version}. "
            "Reboot if the driver was just upgraded; otherwise install matching versions.",
        )
    return None


def _no_module(
    cards: Sequence[PciDevice], library_version: str | None, searched: Sequence[str]
) -> Problem:
    bound = ", ".join(card.address for card in cards if card.driver == "nouveau")
    if library_version is None:
        nouveau = (
            f" nouveau holds {bound}. A driver pod unloads it; before you install a driver on the "
            "host, run `gpuyard host prepare` there and reboot."
        )
        return Problem(
            "DriverMissing",
            "No NVIDIA driver: its kernel module is not loaded, and libnvidia-ml.so.1 is not "
            f"under {', '.join(searched)}. Install it, or name its directory with --driver-root."
            + (nouveau if bound else ""),
        )
    if bound:
        return Problem(
            "NouveauLoaded",
            f"The nouveau driver holds {bound}, so NVIDIA's cannot load. "
            "Run `gpuyard host prepare` on the node, which blacklists it, and reboot.",
        )
    needs = {needed_flavour(card) for card in cards} - {None}
    hint = f" These cards need the {needs.pop()} module." if len(needs) == 1 else ""
    return Problem(
        "DriverNotLoaded",
        f"Driver {library_version} is installed, but its kernel module is not loaded.{hint} "
        "Run `modprobe nvidia`, and read `dmesg` if that fails.",
    )


def needed_flavour(card: PciDevice) -> str | None:
    """Returns the kernel module that a card needs: "open", "proprietary", or None for any."""
    if card.device < _FIRST_TURING:
        return "proprietary"
    return "open" if card.device >= _FIRST_BLACKWELL else None


def not_in_driver(card: PciDevice, module: KernelModule) -> Problem:
    """Returns the problem of a card that is on the PCI bus but that the driver does not list."""
    name = f"{card.address} ({card.vendor:04x}:{card.device:04x})"
    if card.passed_through:
        return Problem(
            "GpuPassedThrough",
            f"{name} is bound to vfio-pci, for a virtual machine.",
            transient=True,
        )
    loaded = "open" if module.open_source else "proprietary"
    needed = needed_flavour(card)
    if card.driver not in ("", "nvidia"):
        why = f"it is bound to {card.driver}. Unbind it, or blacklist that driver and reboot"
    elif needed not in (None, loaded):
        why = f"it needs the {needed} kernel module, and the {loaded} one is loaded. Switch modules"
    else:
        why = "the driver failed to initialize it. Look for NVRM lines about it in `dmesg`"
    return Problem(
        NOT_IN_DRIVER, f"PCI has {name}, which driver {module.version} cannot use: {why}."
    )


def lost(address: str) -> Problem:
    """Returns the problem of a card that has fallen off the PCI bus."""
    return Problem(
        LOST,
        f"{address} has fallen off the PCI bus. Reboot the node, and have the card serviced if "
        "it happens again. If the card was removed on purpose, `gpuyard gpu release` stops this "
        "report.",
    )


def hung(address: str, seconds: float) -> Problem:
    """Returns the problem of a card for which an NVML call missed its deadline."""
    return Problem(
        HUNG,
        f"{address} did not answer NVML within {seconds:g} s. Look for Xid lines in `dmesg`, and "
        "reboot the node if it does not come back.",
    )


def unreadable(address: str, error: str) -> Problem:
    """Returns the problem of a card for which NVML fails in any other way."""
    return Problem(
        "GpuUnreadable", f"NVML cannot read {address}: {error}. Look for Xid lines in `dmesg`."
    )


def nvml_failed(error: str) -> Problem:
    """Returns the problem of a driver whose NVML library does not initialize."""
    return Problem(
        "NvmlFailed", f"NVML did not start: {error}. Run `nvidia-smi` on the node for details."
    )


def not_prepared(error: OSError | GpuyardError) -> Problem:
    """Returns the problem of a node on which device nodes or the CDI spec cannot be written."""
    if isinstance(error, GpuyardError):
        return Problem("NodeNotPrepared", str(error))
    return Problem(
        "NodeNotPrepared",
        f"Cannot write {error.filename}: {error.strerror}. Check that the node's /dev and /run "
        "have room, and that the agent runs privileged.",
    )
