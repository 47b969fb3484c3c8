"""Fetches pinned packages from conda-forge. Exact builds need no solver, index or package cache."""

import asyncio
import hashlib
import json
import re
import shutil
import tempfile
import threading
from collections.abc import Coroutine, Sequence
from pathlib import Path
from typing import BinaryIO

from gpuyard.errors import GpuyardError
from gpuyard.sandbox.programs.catalog import Pin, Progress

_DOWNLOAD_SECONDS = 1200
_OFFLINE = "Check the network and try again, or pass a folder of programs with --binaries."


def fetch(pins: Sequence[Pin], into: Path, progress: Progress) -> None:
    """Put the pinned files of each package under `into`."""
    with tempfile.TemporaryDirectory(dir=into) as scratch:
        _run(_fetch_all(pins, Path(scratch), into, progress))


def relocate(program: bytes, placeholder: bytes) -> bytes:
    """Make a library search path that names conda's build prefix relative to the program.

    conda would write the absolute path of the installation there, and the folder could not move.
    """

    def shorten(string: re.Match[bytes]) -> bytes:
        return string[0].replace(placeholder, b"$ORIGIN/..").ljust(len(string[0]), b"\0")

    return re.sub(re.escape(placeholder) + rb"[^\0]*", shorten, program)


def _run(work: Coroutine[None, None, None]) -> None:
    """Like asyncio.run, but also for a caller that is itself inside an event loop."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(work)
    ended = threading.Event()

    def serve() -> None:
        loop.run_until_complete(asyncio.wait([task]))
        loop.run_until_complete(loop.shutdown_default_executor())
        ended.set()

    threading.Thread(target=serve).start()
    try:
        ended.wait()
    finally:
        loop.call_soon_threadsafe(task.cancel)
        ended.wait()
        loop.close()
    task.result()


async def _fetch_all(pins: Sequence[Pin], scratch: Path, into: Path, progress: Progress) -> None:
    async def fetch_one(pin: Pin) -> None:
        archive = scratch / f"{pin.name}-{pin.version}-{pin.build}.{pin.format}"
        await _download(pin, archive, progress)
        await asyncio.to_thread(_unpack, pin, archive, into)

    try:
        async with asyncio.TaskGroup() as group:
            for pin in pins:
                group.create_task(fetch_one(pin))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


class _Receiver:
    def __init__(self, pin: Pin, file: BinaryIO, progress: Progress) -> None:
        self._pin, self._file, self._progress = pin, file, progress
        self.digest = hashlib.sha256()

    def write(self, chunk: bytes) -> None:
        self._file.write(chunk)
        self.digest.update(chunk)
        self._progress(self._pin.name, self._file.tell(), self._pin.size)


async def _download(pin: Pin, archive: Path, progress: Progress) -> None:
    try:
        from rattler import Channel, Client
        from rattler.networking.middleware import RetryMiddleware
        from rattler.package_streaming import download_to_writer
    except ImportError:
        raise GpuyardError(
            "Fetching the sandbox's programs needs py-rattler.",
            "Run `pip install 'gpuyard[sandbox]'`.",
        ) from None

    url = f"{Channel('conda-forge').base_url.rstrip('/')}/{pin.platform}/{archive.name}"
    client = Client([RetryMiddleware(3)], timeout=_DOWNLOAD_SECONDS)
    progress(pin.name, 0, pin.size)
    with archive.open("wb") as file:
        receiver = _Receiver(pin, file, progress)
        try:
            await download_to_writer(client, url, receiver)
        except Exception as error:  # rattler's exceptions have no narrower base in common.
            raise GpuyardError(
                f"Cannot fetch {pin.name} {pin.version} from conda-forge: {error}.", _OFFLINE
            ) from error
    if receiver.digest.hexdigest() != pin.sha256:
        raise GpuyardError(
            f"{archive.name} from conda-forge does not have its pinned checksum.", _OFFLINE
        )


def _unpack(pin: Pin, archive: Path, into: Path) -> None:
    from rattler.package_streaming import extract

    unpacked = archive.with_name(pin.name)
    extract(archive, unpacked)
    paths = json.loads((unpacked / "info/paths.json").read_bytes())["paths"]
    placeholders = {path["_path"]: path.get("prefix_placeholder") for path in paths}
    for name in pin.files:
        target = into / name
        target.parent.mkdir(parents=True, exist_ok=True)
        (unpacked / name).resolve().rename(target)
        if placeholder := placeholders[name]:
            target.write_bytes(relocate(target.read_bytes(), placeholder.encode()))
        target.chmod(0o755)
    shutil.rmtree(unpacked)
    archive.unlink()
