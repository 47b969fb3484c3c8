"""Lets containers reach the node's nvidia-persistenced and fabric manager.

A daemon deletes its socket, and often the directory, when it stops, and a container whose mount has
no source does not start. So containers mount a permanent directory of gpuyard's, which holds a hard
link to the socket. Running containers then also see the new socket of a daemon that has restarted.
"""

import logging
import os
import stat
from pathlib import Path

from gpuyard.host.root import Root
from gpuyard.model.cdi import Mount

log = logging.getLogger(__name__)

SOCKETS = "/run/gpuyard/sockets"
_DAEMONS = ("nvidia-persistenced", "nvidia-fabricmanager")


def share_sockets(root: Root) -> tuple[Mount, ...]:
    """Updates the links to the sockets. Returns a mount for each daemon seen since the boot."""
    mounts = []
    for daemon in _DAEMONS:
        folder = root.locate(f"{SOCKETS}/{daemon}")
        try:
            _relink(root.locate(f"/run/{daemon}") / "socket", folder / "socket")
        except OSError as error:
            log.debug("Cannot share the socket of %s with containers: %s", daemon, error)
        if folder.is_dir():
            mounts.append(Mount(f"{SOCKETS}/{daemon}", f"/var/run/{daemon}"))
    return tuple(mounts)


def _relink(socket: Path, shared: Path) -> None:
    # No symbolic link is followed: the daemon's user could point one at the runtime's socket.
    if not (os.path.lexists(socket) and stat.S_ISSOCK(socket.lstat().st_mode)):
        shared.unlink(missing_ok=True)
    elif not (os.path.lexists(shared) and os.path.samestat(socket.lstat(), shared.lstat())):
        shared.parent.mkdir(parents=True, exist_ok=True)
        shared.unlink(missing_ok=True)
        os.link(socket, shared, follow_symlinks=False)
