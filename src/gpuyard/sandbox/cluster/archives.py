"""Reads and checks image archives, as `docker save` and OCI tools write them."""

import gzip
import shutil
import tarfile
import zlib
from pathlib import Path

import msgspec

from gpuyard.errors import GpuyardError

MAX_INDEX_BYTES = 4 << 20
_HOW = "Make one with `docker save -o FILE NAME:TAG`."


class _DockerImage(msgspec.Struct):
    tags: list[str] | None = msgspec.field(name="RepoTags", default=None)


class _OciImage(msgspec.Struct):
    annotations: dict[str, str] = {}


class _OciIndex(msgspec.Struct):
    manifests: list[_OciImage]


def stage(source: Path, copy: Path) -> list[str]:
    """Copies an archive, uncompressed, and returns the names of the images in it."""
    try:
        with source.open("rb") as raw, copy.open("wb") as plain:
            gzipped = raw.peek(2).startswith(b"\x1f\x8b")
            shutil.copyfileobj(gzip.GzipFile(fileobj=raw) if gzipped else raw, plain)
        with tarfile.open(copy, "r:") as archive:
            names = _names(archive)
    except (tarfile.TarError, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise GpuyardError(f"{source} is not a whole tar or gzipped tar: {error}.", _HOW) from error
    except (ValueError, RecursionError) as error:
        raise GpuyardError(f"{source} is not an image archive: {error}.", _HOW) from error
    except OSError as error:
        raise GpuyardError(f"Cannot load {source}: {error.strerror}.") from error
    if not names:
        raise GpuyardError(f"No image in {source} has a name that a pod could ask for.", _HOW)
    return names


def _names(archive: tarfile.TarFile) -> list[str]:
    files = {each.name.removeprefix("./"): each for each in archive if each.isfile()}

    def read(name: str) -> bytes:
        content = archive.extractfile(files[name])
        if content is None or files[name].size > MAX_INDEX_BYTES:
            raise ValueError(f"its {name} is larger than {MAX_INDEX_BYTES >> 20} MiB")
        return content.read()

    if "oci-layout" in files and "index.json" in files:
        index = msgspec.json.decode(read("index.json"), type=_OciIndex)
        names = [
            image.annotations.get("io.containerd.image.name")
            or image.annotations.get("org.opencontainers.image.ref.name", "")
            for image in index.manifests
        ]
        return [name for name in names if set(name) & set("/:@")]  # the others are bare tags
    if "manifest.json" in files:
        images = msgspec.json.decode(read("manifest.json"), type=list[_DockerImage])
        return [tag for image in images for tag in image.tags or ()]
    raise ValueError("it has neither a manifest.json nor an index.json")
