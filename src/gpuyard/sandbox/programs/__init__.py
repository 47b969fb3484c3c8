"""The programs that a sandbox runs. They are fetched once, and nothing is installed on the host."""

import hashlib
import platform
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from gpuyard.errors import GpuyardError, UsageError
from gpuyard.sandbox import cache
from gpuyard.sandbox.programs import conda, distribution
from gpuyard.sandbox.programs.catalog import PACKAGE_OF, PINS, Progress, defect

__all__ = ["Programs", "Progress", "ensure", "tool"]


@dataclass(frozen=True)
class Programs:
    """A folder of cluster programs, with bin/, cni/ and lib/, that works from any path."""

    directory: Path

    def path(self, name: str) -> Path:
        return self.directory / "bin" / name

    @property
    def cni_directory(self) -> Path:
        return self.directory / "cni"


def ensure(binaries: Path | None = None, progress: Progress | None = None) -> Programs:
    """Returns the cached programs, fetched if need be, or those in `binaries` with no network."""
    if binaries is not None:
        return _given(binaries.absolute())
    report = progress or _quiet

    def fill(directory: Path) -> None:
        _require_x86()
        distribution.fetch(directory, report)
        conda.fetch(PINS.cluster, directory, report)
        _check_fetched(directory, (file for pin in PINS.cluster for file in pin.files))

    # Never pruned: a running sandbox has the folder mounted, and holds no lock on it.
    return Programs(cache.entry("programs", _key(PINS.cluster, PACKAGE_OF), fill))


def tool(name: str, progress: Progress | None = None) -> Path:
    """Returns the path of `helm` or `prometheus`, which are fetched only when asked for."""
    if name not in PINS.tools:
        raise UsageError(f"There is no tool {name!r}.", f"Choose from {', '.join(PINS.tools)}.")
    pin = PINS.tools[name]

    def fill(directory: Path) -> None:
        _require_x86()
        conda.fetch([pin], directory, progress or _quiet)
        _check_fetched(directory, pin.files)

    return cache.entry("tools", f"{name}-{_key(pin)}", fill) / "bin" / name


def _given(directory: Path) -> Programs:
    next_step = (
        "Run the sandbox once on a machine with a network, "
        "and copy the folder that it leaves under programs/ in its cache."
    )
    if not directory.is_dir():
        raise GpuyardError(f"{directory} is not a folder.", next_step)
    if defects := _defects(directory, PACKAGE_OF):
        lines = (f"\n  {file} ({PACKAGE_OF[file]}) {why}" for file, why in defects.items())
        raise GpuyardError(f"The programs in {directory} will not do:{''.join(lines)}", next_step)
    return Programs(directory)


def _check_fetched(directory: Path, files: Iterable[str]) -> None:
    if defects := _defects(directory, files):
        causes = "; ".join(f"{file} {why}" for file, why in defects.items())
        raise GpuyardError(
            f"From conda-forge, {causes}.",
            "Set GPUYARD_CACHE to a folder that allows programs to run, or use --binaries.",
        )


def _defects(directory: Path, files: Iterable[str]) -> dict[str, str]:
    with ThreadPoolExecutor() as pool:
        checks = {file: pool.submit(defect, directory / file) for file in files}
    return {file: why for file, check in checks.items() if (why := check.result())}


def _require_x86() -> None:
    if platform.machine() != "x86_64":
        raise GpuyardError(
            f"The sandbox's programs are pinned for x86_64, and this is {platform.machine()}.",
            "Pass a folder of programs built for this machine with --binaries.",
        )


def _key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def _quiet(what: str, done: int, total: int) -> None:
    pass
