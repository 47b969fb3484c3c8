"""Atomic file writes.

The GPU simulator's short-lived child processes may import this module, so it imports only `os`.
"""

import os


def write_atomically(
    path: str | os.PathLike[str], content: bytes, *, mode: int | None = None, fsync: bool = False
) -> None:
    """Replaces a file, so that readers see all of the old content or all of the new.

    The directory must exist. A symbolic link at `path` is replaced, not followed. The file gets
    exactly the permissions `mode`, or by default those of any new file under the umask. With
    `fsync`, the new content survives a power cut once this returns. A failed write raises OSError
    and leaves no temporary file.
    """
    directory, name = os.path.split(path)
    # Hidden and with its own suffix, so that programs which scan the directory pass over it.
    draft = os.path.join(directory, f".{name}.{os.urandom(4).hex()}.draft")
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
    descriptor = os.open(draft, flags, 0o666 if mode is None else mode)
    try:
        with open(descriptor, "wb") as file:
            if mode is not None:
                os.chmod(draft, mode)
            file.write(content)
            if fsync:
                file.flush()
                os.fsync(descriptor)
        os.replace(draft, path)
    except BaseException:
        if os.path.lexists(draft):
            os.unlink(draft)
        raise
    if fsync:
        _fsync_directory(directory or ".")


def _fsync_directory(directory: str) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
