"""Prints the plan of a change to a cloud, and runs its steps with progress."""

import time
from collections.abc import Sequence
from contextlib import nullcontext

from rich.text import Text

from gpuyard.cli.render import lines
from gpuyard.cli.render.output import console
from gpuyard.clouds.provider import Step
from gpuyard.errors import GpuyardError

_INDENT = 6


def show(steps: Sequence[Step]) -> None:
    drawn = [Text("Plan:" if steps else "There is nothing to change.", "bold")]
    for number, step in enumerate(steps, 1):
        drawn += lines.wrapped(step.title, _INDENT, lead=f"{number:>{_INDENT - 2}}.")
    lines.show(drawn)


async def run(steps: Sequence[Step]) -> None:
    """Runs the steps in order, and stops at the first that fails."""
    out = console(stderr=True)
    for number, step in enumerate(steps, 1):
        title = Text(f"[{number}/{len(steps)}] {lines.printable(step.title)}")
        if not out.is_terminal:
            out.print(title, soft_wrap=True)
        began = time.monotonic()
        try:
            with out.status(title) if out.is_terminal else nullcontext():
                await step.run()
        except GpuyardError as error:
            raise GpuyardError(
                lines.printable(f"Step {number} failed ({step.title}): {error.message}"),
                f"{error.next_step} Running the same command again is safe.".lstrip(),
            ) from error
        if out.is_terminal:
            out.print(title, Text(f"{time.monotonic() - began:.0f} s", "dim"), soft_wrap=True)
