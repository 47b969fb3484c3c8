"""Finding kubelet's sockets below a root directory that was moved."""

import os
from pathlib import Path

import pytest

from gpuyard.host.root import Root
from gpuyard.kubelet import directories
from gpuyard.kubelet.resources import PodResources
from gpuyard.kubelet.rpc import KubeletError

OWN, OTHER = "0a1b-2c", "ffff-00"


def mountinfo(*mounts):
    return "".join(
        f"1 2 8:1 {source} {target} rw - ext4 /dev/sda rw\n" for source, target in mounts
    )


@pytest.mark.parametrize(
    ("source", "shown", "root"),
    [
        ("/data/kubelet", "/data/kubelet", "/data/kubelet"),
        ("/kubelet", "/mnt/disk/kubelet", "/mnt/disk/kubelet"),
        ("", "/kubelet", "/kubelet"),
        ("/k", r"/my\040disk/k", "/my disk/k"),
    ],
    ids=["on the root disk", "on another disk", "a disk of its own", "with a space"],
)
def test_the_root_is_where_the_pods_own_token_is_mounted(source, shown, root):
    table = mountinfo(
        ("/", f"/host/elsewhere/pods/{OTHER}/volumes/kubernetes.io~projected/token"),
        ("/", f"/host{shown}/pods/{OWN}/volumes/kubernetes.io~projected/token"),
        (f"{source}/pods/{OWN}/etc-hosts", "/etc/hosts"),
    )
    assert directories.roots_in(table, Path("/host")) == [root]


def with_socket(root, directory, made):
    (root / directory).mkdir(parents=True)
    (root / directory / "kubelet.sock").touch()
    os.utime(root / directory / "kubelet.sock", (made, made))
    return root / directory


def test_an_override_wins_on_the_nodes_that_have_a_socket_there(tmp_path):
    root = Root(tmp_path)
    usual = with_socket(root, "/var/lib/kubelet/pod-resources", 2)
    assert directories.find_from_pod(root.locate, "pod-resources", "/data") == usual
    named = with_socket(root, "/data/pod-resources", 1)
    assert directories.find_from_pod(root.locate, "pod-resources", "/data") == named


async def test_a_socket_that_was_missing_is_looked_for_again(tmp_path):
    root = Root(tmp_path)

    def search():
        return directories.find_from_pod(root.locate, "pod-resources", "/data")

    kubelet = PodResources(search(), search)
    with pytest.raises(KubeletError, match="--kubelet-root"):
        await kubelet.allocations()
    with_socket(root, "/data/pod-resources", 1)
    for tried in ("/var/lib/kubelet/pod-resources", "/data/pod-resources"):
        with pytest.raises(KubeletError, match=tried):
            await kubelet.allocations()
