"""A machine's file system, wherever it is mounted."""

import fnmatch
import os
from pathlib import Path, PurePosixPath

from gpuyard.runtime import files

_MOST_LINKS = 40
# Where a loop of links leads: nothing can be read or made there.
_NOWHERE = "/dev/null/too-many-links"


class Root:
    """Takes paths as the machine itself would write them.

    In a pod the node's `/` is at /host, where an absolute symbolic link would lead back into the
    pod. `resolve` and `locate` follow links the way the node does.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def __truediv__(self, path: str) -> Path:
        return self.path / path.lstrip("/")

    def resolve(self, path: str) -> str:
        """`path` with no links in it, still as the machine would write it."""
        done = PurePosixPath("/")
        todo = path.split("/")[::-1]
        links = 0
        while todo and links <= _MOST_LINKS:
            part = todo.pop()
            step = done.parent if part == ".." else done / part
            try:
                target = os.readlink(self / str(step)) if step != done else None
            except OSError:
                target = None
            if target is None:
                done = step
                continue
            links += 1
            todo.extend(target.split("/")[::-1])
            if target.startswith("/"):
                done = PurePosixPath("/")
        return _NOWHERE if links > _MOST_LINKS else str(done)

    def locate(self, path: str) -> Path:
        """Where this process finds `path`."""
        return self / self.resolve(path)

    def read(self, path: str, encoding: str = "utf-8") -> str:
        """A small file's text, stripped. Empty if it cannot be read, as is usual in /sys."""
        try:
            return (self / path).read_text(encoding, errors="replace").strip()
        except OSError:
            return ""

    def names(self, directory: str) -> list[str]:
        try:
            return sorted(os.listdir(self / directory))
        except OSError:
            return []

    def glob(self, pattern: str) -> list[str]:
        """The paths that fit a pattern with `*`, in order. Parts with no `*` need not exist."""
        paths = [""]
        for part in os.path.normpath(pattern).strip("/").split("/"):
            paths = [
                f"{path}/{name}"
                for path in paths
                for name in (
                    fnmatch.filter(self.names(self.resolve(path)), part) if "*" in part else [part]
                )
            ]
        return paths


def write_atomically(path: Path, content: bytes) -> None:
    """Readers see the old content or the new. Does nothing if the content is already there."""
    if path.is_file() and path.read_bytes() == content:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_atomically(path, content)


def link(path: Path, target: str) -> None:
    """Make `path` a symbolic link to `target`, with no moment at which it is missing."""
    if path.is_symlink() and os.readlink(path) == target:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    draft.unlink(missing_ok=True)
    draft.symlink_to(target)
    draft.replace(path)
