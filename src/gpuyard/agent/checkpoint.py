"""What the agent remembers on the node. It fills gaps, and is never trusted over the hardware."""

import errno
import logging

import msgspec
from msgspec.structs import replace

from gpuyard.api.gpunode import GpuNodeSpec
from gpuyard.api.mig import MigConfig
from gpuyard.host.root import Root, write_atomically
from gpuyard.model import problems
from gpuyard.model.faults import FaultHistory
from gpuyard.model.hardware import Card, Problem
from gpuyard.model.policy import Policy

log = logging.getLogger(__name__)

PATH = "/var/lib/gpuyard/state.json"
LOCK = "/run/gpuyard/agent.lock"
_LARGEST_BYTES = 2**20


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


def save(root: Root, state: Checkpoint) -> str:
    """Returns why it could not, or nothing."""
    path, content = root.locate(PATH), msgspec.json.encode(state)
    try:
        try:
            write_atomically(path, content)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            # The old file may vouch for a GPU that has failed since, and its room may be enough.
            path.unlink(missing_ok=True)
            write_atomically(path, content)
    except OSError as error:
        return f"Cannot write {PATH} ({error}). The next agent will not know of new faults."
    return ""
