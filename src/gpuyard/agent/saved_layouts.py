"""Restores a GPU's last MIG slices after a reboot, when no policy or label names a layout."""

from msgspec.structs import replace

from gpuyard.agent.checkpoint import Checkpoint, SavedLayout
from gpuyard.api.gpunode import OTHER_PLUGIN
from gpuyard.api.mig import MigConfig
from gpuyard.model import problems
from gpuyard.model.hardware import Gpu, Hardware
from gpuyard.model.layouts import LayoutError
from gpuyard.model.physical_devices import is_named
from gpuyard.model.profiles import slice_counts
from gpuyard.planner.mig.changes import plan
from gpuyard.planner.node.desired import DesiredNodeConfig

# The layout's name in the GpuNode while slices are being restored.
LAST_USED = "last-used"

# In these states an administrator or another program may change the slices on purpose.
_HANDED_OVER = (OTHER_PLUGIN, problems.RELEASING.reason, problems.RELEASED.reason)


def review(hardware: Hardware, intent: DesiredNodeConfig, state: Checkpoint) -> DesiredNodeConfig:
    """Records each GPU's slices in `state`, and returns `intent` with those that were lost."""
    problem = hardware.problem
    if problem and (state.spec.release_driver or problem.reason not in _HANDED_OVER):
        for each in state.saved_layouts.values():
            each.boot_id = ""
    wanted = {}
    for card in hardware.cards:
        if card.problem or not (gpu := card.gpu):
            continue
        saved = state.saved_layouts.pop(gpu.uuid, None)
        if is_named(gpu, intent.policy.spec.exclude) or not (saved or intent.layout):
            continue
        if saved and (not intent.layout or intent.layout_error) and _lost(gpu, saved, state):
            state.saved_layouts[gpu.uuid] = replace(saved, restoring=True)
            wanted[card.pci.address] = saved.wanted
        elif (slices := slice_counts(gpu)) and not gpu.mig_pending:
            state.saved_layouts[gpu.uuid] = SavedLayout(
                MigConfig(mig=True, slices=slices), state.boot_id
            )
    return replace(intent, layout=intent.layout or LAST_USED, wanted=wanted) if wanted else intent


def _lost(gpu: Gpu, saved: SavedLayout, state: Checkpoint) -> bool:
    """Slices that someone removed by hand, or replaced after the reboot, are not lost."""
    if not saved.restoring and (saved.boot_id == state.boot_id or gpu.instances):
        return False
    try:
        return not plan(gpu, saved.wanted).done
    except LayoutError:
        return False
