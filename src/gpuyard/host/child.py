"""Child processes that may never finish.

A call into the GPU driver can block for good, even past SIGKILL. So whatever touches the driver
runs in a child, which is killed at its deadline and never waited for.
"""

import asyncio
import contextlib
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from gpuyard.host.driver import DriverFiles
from gpuyard.host.root import Root, link


class Finished(Struct, frozen=True):
    status: int
    output: str
    errors: str

    @property
    def complaint(self) -> str:
        last_line = self.errors.strip().rpartition("\n")[2].rstrip(".")
        return last_line or f"exit status {self.status}"


def python_module(name: str) -> list[str]:
    # -P: the working directory may hold anything, and the child often runs as root.
    return [sys.executable, "-P", "-m", name]


def driver_environment(root: Root, files: DriverFiles, scratch: Path) -> dict[str, str]:
    """The variables under which a child loads the driver's libraries.

    They load each other by name, so they must be on the search path. The node's library
    directory cannot be, because its C library would replace ours; a folder of links is.
    """
    folder = scratch / f"driver-{files.version}"
    for name, path in files.libraries.items():
        link(folder / name, str(root / path))
    inherited = filter(None, [os.environ.get("LD_LIBRARY_PATH")])
    return {"LD_LIBRARY_PATH": os.pathsep.join([str(folder), *inherited])}


def kill(process: asyncio.subprocess.Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        process.kill()


async def run_briefly(
    command: Sequence[str], seconds: float, environment: Mapping[str, str] | None = None
) -> Finished:
    """Run `command` to its end, or kill it and raise TimeoutError."""
    process = await asyncio.create_subprocess_exec(
        *command,
        env={**os.environ, **(environment or {})},
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    try:
        async with asyncio.timeout(seconds):
            output, errors = await process.communicate()
            status = await process.wait()
    finally:
        kill(process)
    return Finished(status, output.decode(errors="replace"), errors.decode(errors="replace"))
