"""Writes container images as an OCI archive. The same input always gives the same bytes."""

import hashlib
import io
import json
import os
import platform
import shutil
import tarfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

_CHUNK = 1 << 20
_MEDIA_TYPE = "application/vnd.oci.image."


@dataclass(frozen=True)
class File:
    """A regular file in a layer, with its content in memory."""

    content: bytes
    mode: int = 0o644


@dataclass(frozen=True)
class Directory:
    """A directory in a layer. Only needed if it is empty or has a special mode."""

    mode: int = 0o755


@dataclass(frozen=True)
class Symlink:
    """A symbolic link in a layer."""

    target: str


Entry = File | Directory | Symlink | Path
"""A Path is a file on this machine, or a directory with all that is in it. Both are streamed."""

Layer = Mapping[str, Entry]
"""Entries by their path in the image. Parents are implied, and root owns everything."""


@dataclass(frozen=True)
class Image:
    """A container image to write: its reference, layers and runtime configuration."""

    reference: str
    """In full, with a registry and a tag, as kubelet will ask for it."""
    layers: Sequence[Layer | Path]
    """Lowest first. A Path is a file that `write_layer` wrote."""
    entrypoint: Sequence[str] = ()
    command: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    user: str = ""


def write_archive(path: Path, *images: Image) -> None:
    """Writes the images as one uncompressed tar, for `ctr images import`."""
    with path.open("wb") as file:
        archive = _Archive(file)
        index = {"schemaVersion": 2, "manifests": [archive.add_image(image) for image in images]}
        archive.add_file("index.json", _json(index))
        archive.add_file("oci-layout", _json({"imageLayoutVersion": "1.0.0"}))
        file.write(bytes(2 * tarfile.BLOCKSIZE))


def write_layer(path: Path, layer: Layer) -> None:
    """Writes one layer to its own file, so that many archives can reuse it."""
    with path.open("wb") as file:
        _pack(layer, _Digesting(file))


class _Digesting(io.RawIOBase):
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._start = file.tell()
        self.digest = hashlib.sha256()

    def write(self, data: Any) -> int:
        self.digest.update(data)
        return self._file.write(data)

    def tell(self) -> int:
        return self._file.tell() - self._start


class _Archive:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._blobs: set[str] = set()

    def add_image(self, image: Image) -> dict[str, Any]:
        layers = [self._add_layer(layer) for layer in image.layers]
        config = {
            "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
            "os": "linux",
            "config": {
                "Cmd": list(image.command),
                "Entrypoint": list(image.entrypoint),
                "Env": [f"{name}={value}" for name, value in image.env.items()],
                "User": image.user,
            },
            "rootfs": {"type": "layers", "diff_ids": [layer["digest"] for layer in layers]},
        }
        manifest = {
            "schemaVersion": 2,
            "mediaType": f"{_MEDIA_TYPE}manifest.v1+json",
            "config": self._add_blob("config.v1+json", lambda out: out.write(_json(config))),
            "layers": layers,
        }
        descriptor = self._add_blob("manifest.v1+json", lambda out: out.write(_json(manifest)))
        return descriptor | {"annotations": {"io.containerd.image.name": image.reference}}

    def add_file(self, name: str, content: bytes) -> None:
        self._file.write(_header(name, len(content)) + content + _padding(len(content)))

    def _add_layer(self, layer: Layer | Path) -> dict[str, Any]:
        if not isinstance(layer, Path):
            return self._add_blob("layer.v1.tar", lambda out: _pack(layer, out))
        with layer.open("rb") as packed:
            return self._add_blob("layer.v1.tar", lambda out: shutil.copyfileobj(packed, out))

    def _add_blob(self, kind: str, write: Callable[[_Digesting], object]) -> dict[str, Any]:
        # A blob is named after its digest, so its header is filled in afterwards.
        start = self._file.tell()
        self._file.write(bytes(tarfile.BLOCKSIZE))
        out = _Digesting(self._file)
        write(out)
        size, digest = out.tell(), out.digest.hexdigest()
        self._file.write(_padding(size))
        self._file.seek(start)
        if digest in self._blobs:
            self._file.truncate()
        else:
            self._blobs.add(digest)
            self._file.write(_header(f"blobs/sha256/{digest}", size))
            self._file.seek(0, os.SEEK_END)
        return {"mediaType": _MEDIA_TYPE + kind, "digest": f"sha256:{digest}", "size": size}


def _pack(layer: Layer, out: _Digesting) -> None:
    entries: dict[PurePosixPath, Entry] = {}
    for name, entry in layer.items():
        entries.update(_expand(PurePosixPath(name.lstrip("/")), entry))
    for parent in {parent for path in entries for parent in path.parents}:
        if not isinstance(entries.setdefault(parent, Directory()), Directory):
            raise ValueError(f"/{parent} has entries below it, and is not a directory")
    entries.pop(PurePosixPath(), None)
    with tarfile.TarFile(
        fileobj=out, mode="w", format=tarfile.GNU_FORMAT, copybufsize=_CHUNK
    ) as tar:
        for path in sorted(entries):
            _add(tar, tarfile.TarInfo(str(path)), entries[path])


def _expand(path: PurePosixPath, entry: Entry) -> Iterator[tuple[PurePosixPath, Entry]]:
    if not (isinstance(entry, Path) and entry.is_dir()):
        yield path, entry
        return
    yield path, Directory()
    for child in entry.iterdir():
        inner = Symlink(os.readlink(child)) if child.is_symlink() else child
        yield from _expand(path / child.name, inner)


def _add(tar: tarfile.TarFile, info: tarfile.TarInfo, entry: Entry) -> None:
    match entry:
        case Directory(mode):
            info.type, info.mode = tarfile.DIRTYPE, mode
            tar.addfile(info)
        case Symlink(target):
            info.type, info.mode, info.linkname = tarfile.SYMTYPE, 0o777, target
            tar.addfile(info)
        case File(content, mode):
            info.size, info.mode = len(content), mode
            tar.addfile(info, io.BytesIO(content))
        case Path() if entry.is_file():
            status = entry.stat()
            info.size, info.mode = status.st_size, 0o755 if status.st_mode & 0o111 else 0o644
            with entry.open("rb") as file:
                tar.addfile(info, file)
        case _:
            raise ValueError(f"/{info.name}: {entry!r} is not a file, a directory or a link")


def _header(name: str, size: int) -> bytes:
    info = tarfile.TarInfo(name)
    info.size = size
    return info.tobuf(tarfile.GNU_FORMAT)  # The one format that fits any size into one block.


def _padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)


def _json(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()
