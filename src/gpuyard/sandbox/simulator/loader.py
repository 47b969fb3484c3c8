"""Running a Python program against simulated GPUs."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from . import kernel_log
from .driver import Driver, library_directory
from .machine import Machine
from .store import DIRECTORY

HOOK_DIRECTORY = Path(__file__).parent / "hook"

_USUAL_DRIVER = Driver()


@contextmanager
def scratch_machine(
    cards: Sequence[str], *, driver: Driver | None = _USUAL_DRIVER
) -> Iterator[tuple[Path, dict[str, str]]]:
    """Creates a machine in a temporary directory, with no node and no need for root.

    Yields the machine's root, and the environment variables with which a child process uses it.
    """
    with tempfile.TemporaryDirectory(prefix="gpuyard-machine-") as directory:
        root = Machine.create(
            Path(directory), cards, seed="scratch", driver=driver, scratch=True
        ).root
        for name in ("proc", "sys"):
            (root / name).symlink_to(f"{DIRECTORY}/{name}")
        (root / "dev").mkdir(exist_ok=True)
        (root / "dev/kmsg").hardlink_to(root / DIRECTORY / kernel_log.NAME)
        first = {
            "PYTHONPATH": HOOK_DIRECTORY,
            "LD_LIBRARY_PATH": library_directory(root, (driver or _USUAL_DRIVER).root),
        }
        yield root, {name: _prepend(path, name) for name, path in first.items()}


def _prepend(path: Path, variable: str) -> str:
    return os.pathsep.join(filter(None, (str(path), os.environ.get(variable))))
