"""What the agent remembers on the node. It fills gaps, and is never trusted over the hardware."""

import contextlib
import logging
import os

import msgspec
from msgspec.structs import replace

from gpuyard.api.gpunode import GpuNodeSpec
from gpuyard.api.mig import MigConfig
from gpuyard.host.root import Root
from gpuyard.model import problems
from gpuyard.model.faults import FaultHistory
from gpuyard.model.hardware import Card, Problem
from gpuyard.model.policy import Policy
from gpuyard.runtime.files import write_atomically

log = logging.getLogger(__name__)

PATH = "/var/lib/gpuyard/state.json"
LOCK = "/run/gpuyard/agent.lock"
_LARGEST_BYTES = 2**20
# A file with this modification time is older than a write that failed.
_OUTDATED_MTIME = 0


class ValidationResult(msgspec.Struct, frozen=True):
    """Why a GPU may be offered under this driver: Passed, Simulated or InUse."""

    driver_version: str
    outcome: str


class SavedLayout(msgspec.Struct):
    """The slices that a GPU had when it was last seen, in the boot `boot_id`.

    `boot_id` is emptied when the driver goes away, since that destroys slices as a reboot does.
    """

    wanted: MigConfig
    boot_id: str
    restoring: bool = False


class Checkpoint(msgspec.Struct, kw_only=True):
    """A stored format: fields may be added, with defaults, and never change their meaning."""

    version: int = 1
    boot_id: str = ""
    # By PCI address. They keep IDs and labels steady while a card or the driver is away.
    cards: dict[str, Card] = {}
    # By UUID, for this boot.
    proofs: dict[str, ValidationResult] = {}
    failed_checks: dict[str, Problem] = {}
    # The last policy that worked here, and the layout that was asked for with it.
    policy: Policy = Policy()
    layout: str = ""
    rebooted_for_mig: bool = False
    # By UUID. They outlive reboots.
    records: dict[str, FaultHistory] = {}
    # The GpuNode's, for a start at which the API server is away.
    spec: GpuNodeSpec = GpuNodeSpec()
    # By UUID, for the GPUs that a layout has cut.
    saved_layouts: dict[str, SavedLayout] = {}
    # Whether the file was missing or damaged, and the GpuNode's faults have yet to be read back.
    records_lost: bool = False


def boot_id(root: Root) -> str:
    return root.read("/proc/sys/kernel/random/boot_id")


def load(root: Root, present: set[str]) -> Checkpoint:
    """A reboot voids the checks, and the sound cards whose address is no longer `present`."""
    path, boot = root.locate(PATH), boot_id(root)
    try:
        with path.open("rb") as file:
            state = msgspec.json.decode(file.read(_LARGEST_BYTES), type=Checkpoint)
        if path.stat().st_mtime == _OUTDATED_MTIME:
            state = replace(state, proofs={}, records_lost=True)
    except FileNotFoundError:
        state = Checkpoint(records_lost=True)
    except (OSError, ValueError, RecursionError) as error:
        log.warning("Cannot read %s (%s). Taking faults from the GpuNode.", PATH, error)
        state = Checkpoint(records_lost=True)
    if state.boot_id == boot:
        return state
    cards = {
        at: replace(card, problem=None)
        for at, card in state.cards.items()
        if at in present or _was_lost(card)
    }
    for record in state.records.values():
        if record.baseline:
            # NVLinks come up late in each boot, so only the PCIe width is expected again.
            record.baseline = replace(record.baseline, nvlinks_down=None, switched=False)
    return replace(state, boot_id=boot, cards=cards, proofs={}, failed_checks={})


def _was_lost(card: Card) -> bool:
    return card.problem is not None and card.problem.reason in (problems.LOST, problems.HUNG)


class CheckpointFile:
    """Writes the checkpoint to the node. `error` says why the last write failed, if it did."""

    def __init__(self, root: Root) -> None:
        self.error = ""
        self._root = root
        self._written = b""

    def save(self, checkpoint: Checkpoint, *, fsync: bool = False) -> None:
        """Writes the checkpoint if it has changed, or in any case with `fsync`."""
        content = msgspec.json.encode(checkpoint)
        if content == self._written and not fsync:
            return
        path = self._root.locate(PATH)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, content, fsync=fsync)
        except OSError as failure:
            # The old file stays, but it may vouch for a GPU that has failed since. Setting a
            # file's time takes no room, so this works on a full disk.
            with contextlib.suppress(OSError):
                os.utime(path, (_OUTDATED_MTIME, _OUTDATED_MTIME))
            error = f"Cannot write {PATH}: {failure.strerror}."
            if error != self.error:
                log.warning("%s The next agent will take new faults from the GpuNode.", error)
            self.error, self._written = error, b""
        else:
            self.error, self._written = "", content
