"""The ways in which a driver or a card can be unusable, each with its cause and next step."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.errors import GpuyardError
from gpuyard.model.hardware import PciDevice, Problem

NOT_IN_DRIVER = "GpuNotInDriver"
LOST = "GpuLost"
HUNG = "GpuNotResponding"

VALIDATING = Problem("Validating", "A device is being checked.", transient=True)
RELEASED = Problem(
    "DriverReleased",
    "The agent has let go of the driver, as the GpuNode's spec asks.",
    transient=True,
)
RELEASING = Problem("DriverReleasing", "The agent is letting go of the driver.", transient=True)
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
    """What can be told to be wrong before NVML is loaded."""
    if cards and all(card.passed_through for card in cards):
        return Problem(
            "GpuPassedThrough", "Every card is kept for a virtual machine.", transient=True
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
    held = ", ".join(card.address for card in cards if card.driver == "nouveau")
    if library_version is None:
        nouveau = (
            f" nouveau holds {held}. A driver pod unloads it; before you install a driver on the "
            "host, run `gpuyard host prepare` there and reboot."
        )
        return Problem(
            "DriverMissing",
            "No NVIDIA driver: its kernel module is not loaded, and libnvidia-ml.so.1 is not "
            f"under {', '.join(searched)}. Install it, or name its directory with --driver-root."
            + (nouveau if held else ""),
        )
    if held:
        return Problem(
            "NouveauLoaded",
            f"The nouveau driver holds {held}, so NVIDIA's cannot load. "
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
    """The only flavour of kernel module that can drive this card, or None if both can."""
    if card.device < _FIRST_TURING:
        return "proprietary"
    return "open" if card.device >= _FIRST_BLACKWELL else None


def not_in_driver(card: PciDevice, module: KernelModule) -> Problem:
    """Explain a card that PCI shows and the driver does not."""
    name = f"{card.address} ({card.vendor:04x}:{card.device:04x})"
    if card.passed_through:
        return Problem("GpuPassedThrough", f"{name} is kept for a virtual machine.", transient=True)
    loaded = "open" if module.open_source else "proprietary"
    needed = needed_flavour(card)
    if card.driver not in ("", "nvidia"):
        why = f"it is bound to {card.driver}. Unbind it, or blacklist that driver and reboot"
    elif needed not in (None, loaded):
        why = f"it needs the {needed} kernel module, and the {loaded} one is loaded. Install that"
    else:
        why = "the driver did not take it up. Look for NVRM lines about it in `dmesg`"
    return Problem(
        NOT_IN_DRIVER, f"PCI has {name}, which driver {module.version} cannot use: {why}."
    )


def lost(address: str) -> Problem:
    return Problem(
        LOST,
        f"{address} has fallen off the PCI bus. Reboot the node, and have the card serviced if "
        "it happens again. If it was taken out, `gpuyard gpu release` forgets it.",
    )


def hung(address: str, seconds: float) -> Problem:
    return Problem(
        HUNG,
        f"{address} did not answer NVML within {seconds:g} s. Look for Xid lines in `dmesg`, and "
        "reboot the node if it does not come back.",
    )


def unreadable(address: str, error: str) -> Problem:
    return Problem(
        "GpuUnreadable", f"NVML cannot read {address}: {error}. Look for Xid lines in `dmesg`."
    )


def nvml_failed(error: str) -> Problem:
    return Problem("NvmlFailed", f"NVML did not start: {error}. See what `nvidia-smi` says there.")


def not_prepared(error: OSError | GpuyardError) -> Problem:
    """Device nodes or the CDI spec could not be made."""
    if isinstance(error, GpuyardError):
        return Problem("NodeNotPrepared", str(error))
    return Problem(
        "NodeNotPrepared",
        f"Cannot write {error.filename}: {error.strerror}. Check that the node's /dev and /run "
        "have room, and that the agent runs privileged.",
    )
