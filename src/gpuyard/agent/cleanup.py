"""Removes the agent's files from a node. `gpuyard uninstall` runs it once the agent has gone."""

import fcntl
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from gpuyard.agent.checkpoint import LOCK
from gpuyard.errors import GpuyardError
from gpuyard.host.node_paths import NODE_PATHS
from gpuyard.host.root import Root
from gpuyard.kubelet import directories


def clean(root: Root) -> None:
    """Removes the agent's files. Device nodes and MIG layouts stay, as running pods use them."""
    with suppress(FileNotFoundError), root.locate(LOCK).open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise GpuyardError("An agent is still running on this node.") from None
    for socket in directories.find(root.locate, "device-plugins").glob("gpuyard-*.sock"):
        socket.unlink()
    for name in NODE_PATHS:
        # The last part is not followed: where it is a link, what it leads to is not ours.
        folder, last = os.path.split(name)
        _remove(root.locate(folder) / last)


def _remove(path: Path) -> None:
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
        if Path(mount_point := line.split()[4]).is_relative_to(path):
            raise GpuyardError(f"Something is mounted at {mount_point}.")
    shutil.rmtree(path)


if __name__ == "__main__":
    try:
        clean(Root(Path("/host")))
    except (GpuyardError, OSError) as error:
        sys.exit(str(error).strip())
