"""A machine's file system, wherever it is mounted."""

import fnmatch
import os
from pathlib import Path, PurePosixPath

from gpuyard.runtime import files

_MAX_LINKS = 40
# What a loop of symbolic links resolves to. Nothing can be read or created at this path.
_NOWHERE = "/dev/null/too-many-links"


class Root:
    """A machine's root directory, which takes absolute paths as the machine itself writes them.

    In the agent's pod, the node's `/` is mounted at /host, where an absolute symbolic link would
    lead back into the pod. `resolve` and `locate` follow links the way the node does. `root / path`
    only joins the paths.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def __truediv__(self, path: str) -> Path:
        return self.path / path.lstrip("/")

    def resolve(self, path: str) -> str:
        """Returns `path` with all symbolic links resolved, as a path of the machine."""
        done = PurePosixPath("/")
        todo = path.split("/")[::-1]
        links = 0
        while todo and links <= _MAX_LINKS:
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
        return _NOWHERE if links > _MAX_LINKS else str(done)

    def locate(self, path: str) -> Path:
        """Returns the path at which this process finds the machine's `path`, following links."""
        return self / self.resolve(path)

    def read(self, path: str, encoding: str = "utf-8") -> str:
        """Returns a small file's stripped text, or "" if it is unreadable, as is usual in /sys."""
        try:
            return (self / path).read_text(encoding, errors="replace").strip()
        except OSError:
            return ""

    def names(self, directory: str) -> list[str]:
        """Returns a directory's sorted entries, or none if the directory cannot be read."""
        try:
            return sorted(os.listdir(self / directory))
        except OSError:
            return []

    def glob(self, pattern: str) -> list[str]:
        """Returns the sorted paths that match a pattern. Parts with no `*` need not exist."""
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


def write_if_changed(path: Path, content: bytes) -> None:
    """Atomically writes a file, and creates its directory, unless it already has `content`."""
    if path.is_file() and path.read_bytes() == content:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_atomically(path, content)


def link(path: Path, target: str) -> None:
    """Makes `path` a symbolic link to `target`, with no moment at which `path` is missing."""
    if path.is_symlink() and os.readlink(path) == target:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    draft.unlink(missing_ok=True)
    draft.symlink_to(target)
    draft.replace(path)
