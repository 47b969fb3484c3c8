"""Renders the output of `gpuyard mig plan`."""

from collections.abc import Mapping, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpuyard.api.mig import MigConfig, Profile
from gpuyard.cli.render.bars import bar
from gpuyard.model import geometry
from gpuyard.model.hardware import Gpu
from gpuyard.model.layouts import built_ins
from gpuyard.sdk.plans import outlook


def show_change(
    out: Console, gpu: Gpu, wanted: MigConfig | None, users: Mapping[str, list[int]]
) -> None:
    """Draws a GPU before and after a change, and names the processes that block the change."""
    found, after = outlook(gpu, wanted, users)
    _title(out, gpu)
    if not (found.steps or found.blocked_by):
        _draw(out, "stays", gpu, users)
        return
    _draw(out, "before", gpu, users)
    if after.mig_enabled and not geometry.width(after.profiles):
        out.print("after  MIG is on. The GPU reports its placements only then, or only to root.")
    else:
        _draw(out, "after", after, users)
    for uuid, pids in found.blocked_by.items():
        who = ", ".join(map(str, pids))
        out.print(f"Waits for {uuid}, in use by process {who}.", style="yellow", soft_wrap=True)


def show_choices(out: Console, gpus: Sequence[Gpu], users: Mapping[str, list[int]]) -> None:
    """Draws the GPUs as they are, and lists the profiles and layouts of each model."""
    for gpu in gpus:
        _title(out, gpu)
        _draw(out, "now", gpu, users)
    for gpu in {(gpu.name, gpu.profiles): gpu for gpu in gpus if gpu.mig_capable}.values():
        if not gpu.profiles:
            out.print(f"\nThe {gpu.name} reports its profiles only to root, or with MIG on.")
            continue
        out.print(f"\nProfiles of the {gpu.name}", style="bold")
        table = Table("Profile", "ID", "Most", "MiB", "SMs", "Placements", box=None, pad_edge=False)
        for each in in_order(gpu.profiles):
            figures = each.id, each.max_count, each.memory_mib, each.multiprocessors
            table.add_row(each.name, *map(str, figures), placements(each))
        out.print(table)
        out.print(f"Layouts: {', '.join(built_ins(gpu))}")


def in_order(profiles: Sequence[Profile]) -> list[Profile]:
    return sorted(profiles, key=lambda each: (each.compute_slices, each.memory_mib, each.name))


def placements(profile: Profile) -> str:
    """Formats a profile's placements as nvidia-smi does: `{starts}:size`."""
    starts = ",".join(map(str, profile.starts))
    return f"{{{starts}}}:{profile.size}" if starts else "unknown"


def _title(out: Console, gpu: Gpu) -> None:
    note = ", which cannot do MIG" if not gpu.mig_capable else ""
    note += ", with a change of mode pending" if gpu.mig_pending else ""
    out.print(f"GPU {gpu.index}: {gpu.name}{note}", style="bold")


def _draw(out: Console, when: str, gpu: Gpu, users: Mapping[str, list[int]]) -> None:
    out.print(Text(f"{when:7}") + bar(gpu, users.keys()), soft_wrap=True)
