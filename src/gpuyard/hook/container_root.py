"""Reads and writes a container's root file system without ever leaving it."""

import errno
import os
import stat

_MOST_LINKS = 40
_MOST_DEPTH = 64
_LOOK = os.O_PATH | os.O_NOFOLLOW


class Descriptor:
    """A file descriptor that is closed when the last reference to it goes."""

    def __init__(self, number: int) -> None:
        self.number = number
        # Opening or mounting this path reaches the very same file, whatever its name is by now.
        self.path = f"/proc/self/fd/{number}"

    def __del__(self) -> None:
        os.close(self.number)

    def child(self, name: str) -> "Descriptor":
        """The entry `name` of this directory. A link is not followed, and a device not opened."""
        return Descriptor(os.open(name, _LOOK, dir_fd=self.number))

    def mode(self) -> int:
        return os.fstat(self.number).st_mode

    def mount_id(self) -> int:
        """Unlike the device number, this tells a bind mount from the file system around it."""
        with open(f"/proc/self/fdinfo/{self.number}", "rb") as file:
            return int(file.read().partition(b"mnt_id:")[2].split()[0])


class ContainerRoot:
    """The files that came with a container's image, addressed by their paths in the container.

    Paths are walked one name at a time, on descriptors, and links are resolved as the container
    would resolve them. The kernel follows none, so /proc/1/root cannot lead to the node.

    A path that enters another mount is refused with EXDEV. Volumes are already mounted when the
    hook runs, and an image whose /etc links into one must not have root write there for it.
    """

    def __init__(self, path: str) -> None:
        self.directory = Descriptor(os.open(path, os.O_PATH | os.O_DIRECTORY))
        self._mount_id = self.directory.mount_id()

    def is_file(self, path: str) -> bool:
        try:
            return stat.S_ISREG(self.find(path).mode())
        except OSError:
            return False

    def names(self, directory: str, most: int) -> list[str]:
        """The names in a directory. More than `most` of them are refused with EFBIG."""
        found: list[str] = []
        opened = self.find(directory)
        with os.scandir(opened.path) as entries:
            for entry in entries:
                if len(found) == most:
                    raise _error(errno.EFBIG, directory)
                found.append(entry.name)
        return sorted(found)

    def open(self, path: str) -> Descriptor:
        """Open a regular file for reading. Any other kind could block, or drive a device."""
        file = self.find(path)
        if not stat.S_ISREG(file.mode()):
            raise _error(errno.EINVAL, path)
        return Descriptor(os.open(file.path, os.O_RDONLY))

    def read(self, path: str, most: int) -> bytes:
        """A regular file's content. More than `most` bytes are refused with EFBIG."""
        file = self.open(path)
        size = os.fstat(file.number).st_size
        if size > most:
            raise _error(errno.EFBIG, path)
        return os.pread(file.number, size, 0)

    def write(self, path: str, content: bytes) -> None:
        """Replace `path` atomically by a file that all may read. A link there is not followed."""
        parent, name = os.path.split(path)
        directory = self.find(parent, create=True)
        at, draft = directory.number, f".{name}.{os.urandom(8).hex()}"
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        descriptor = os.open(draft, flags, 0o644, dir_fd=at)
        try:
            with open(descriptor, "wb") as file:
                os.fchmod(descriptor, 0o644)
                file.write(content)
            os.rename(draft, name, src_dir_fd=at, dst_dir_fd=at)
        except OSError:
            os.unlink(draft, dir_fd=at)
            raise

    def find(self, path: str, *, create: bool = False) -> Descriptor:
        """Resolve `path`. With `create`, whatever is missing is made as a directory."""
        walked = [self.directory]
        remaining = _parts(path)
        links = 0
        while remaining:
            name = remaining.pop()
            if name == "..":
                walked = walked[:-1] or walked
                continue
            entry = self._enter(walked[-1], name, create=create)
            if stat.S_ISLNK(entry.mode()):
                links += 1
                target = os.readlink("", dir_fd=entry.number)
                remaining += _parts(target)
                walked = walked[:1] if target.startswith("/") else walked
            else:
                walked.append(entry)
            if links > _MOST_LINKS or len(walked) > _MOST_DEPTH:
                raise _error(errno.ELOOP, path)
        return walked[-1]

    def _enter(self, directory: Descriptor, name: str, *, create: bool) -> Descriptor:
        try:
            entry = directory.child(name)
        except FileNotFoundError:
            if not create:
                raise
            os.mkdir(name, 0o755, dir_fd=directory.number)
            entry = directory.child(name)
        if entry.mount_id() != self._mount_id:
            raise _error(errno.EXDEV, name)
        return entry


def _parts(path: str) -> list[str]:
    """The names in `path`, last first."""
    return [name for name in reversed(path.split("/")) if name not in ("", ".")]


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)
