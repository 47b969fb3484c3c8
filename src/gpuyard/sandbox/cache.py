"""The folder where fetched programs and built images are kept, shared by every sandbox."""

import fcntl
import os
import shutil
import threading
from collections.abc import Callable
from pathlib import Path

from gpuyard.errors import GpuyardError

_pinned: dict[Path, int] = {}
_pinned_lock = threading.Lock()


def directory() -> Path:
    """Returns the cache's directory, which may not exist yet."""
    if chosen := os.environ.get("GPUYARD_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "gpuyard"


def entry(
    category: str, key: str, fill: Callable[[Path], None], *, keep: int | None = None
) -> Path:
    """Returns the cache's folder `category/key`, and creates it with `fill` if it is absent.

    `fill` gets an empty folder, which is renamed afterwards, so an entry appears whole or not at
    all. Creating an entry prunes all but the `keep` most recently used entries of its category. An
    entry that a running process has asked for is never pruned.
    """
    path = directory() / category / key
    try:
        if _pin(path):
            return path
        path.parent.mkdir(parents=True, exist_ok=True)
        with (path.parent / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not _pin(path):
                _create(path, fill)
                _pin(path)
                if keep is not None:
                    _prune(path.parent, keep)
    except OSError as error:
        raise GpuyardError(
            f"Cannot prepare {path}: {error}.",
            "Check that there is room, or set GPUYARD_CACHE to a folder that you can write to.",
        ) from error
    return path


def _pin(path: Path) -> bool:
    """Keeps an entry from being pruned until this process ends. False if the entry is absent."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    except FileNotFoundError:
        return False
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    try:
        # It may have been pruned while we waited for the lock.
        present = os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        present = False
    if not present:
        os.close(descriptor)
        return False
    with _pinned_lock:
        if path in _pinned:
            os.close(_pinned[path])
        _pinned[path] = descriptor
    if os.access(path, os.W_OK):
        os.utime(path)
    return True


def _create(path: Path, fill: Callable[[Path], None]) -> None:
    partial = path.parent / ".partial"
    shutil.rmtree(partial, ignore_errors=True)  # Left by a process that was killed.
    partial.mkdir()
    try:
        partial.chmod(0o755)
        fill(partial)
        partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _prune(category: Path, keep: int) -> None:
    entries = [path for path in category.iterdir() if not path.name.startswith(".")]
    entries.sort(key=lambda path: path.stat().st_mtime_ns, reverse=True)
    for path in entries[keep:]:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Renamed first, so that an interruption never leaves half an entry under its key.
            shutil.rmtree(path.rename(category / ".partial"))
        except BlockingIOError:
            continue
        finally:
            os.close(descriptor)
