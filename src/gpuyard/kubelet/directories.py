"""Where a node's kubelet keeps its sockets."""

from collections.abc import Callable
from pathlib import Path

# Some distributions move one folder of sockets and not the other, so each is looked for alone.
_ROOTS = (
    "/var/lib/kubelet",
    "/var/snap/microk8s/common/var/lib/kubelet",
    "/var/lib/k0s/kubelet",
)


def find(locate: Callable[[str], Path], folder: str) -> Path:
    """`device-plugins` or `pod-resources`. The newest socket wins over an old install's."""
    candidates = [locate(f"{root}/{folder}") for root in _ROOTS]

    def made(directory: Path) -> float:
        try:
            return (directory / "kubelet.sock").stat().st_mtime
        except OSError:
            return 0

    return max(candidates, key=made)
