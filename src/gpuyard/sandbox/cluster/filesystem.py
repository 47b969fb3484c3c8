"""Sets up a node's mounts. The node's first process does this in its own mount namespace."""

import os
import stat
import uuid
from pathlib import Path

from gpuyard.sandbox.cluster import cgroups, linux
from gpuyard.sandbox.cluster.plan import NodePlan

BOOT_ID = "/run/sandbox/proc/kernel/random/boot_id"

# Kubelet would set these sysctls for the whole host unless they already have these values. So plain
# files with the values are mounted over them.
_KUBELET_SYSCTLS = {
    "vm/overcommit_memory": "1",
    "vm/panic_on_oom": "0",
    "kernel/panic": "10",
    "kernel/panic_on_oops": "1",
    "kernel/keys/root_maxkeys": "1000000",
    "kernel/keys/root_maxbytes": "25000000",
}
_DEVICES = {
    "null": (1, 3, 0o666),
    "zero": (1, 5, 0o666),
    "full": (1, 7, 0o666),
    "random": (1, 8, 0o666),
    "urandom": (1, 9, 0o666),
    "tty": (5, 0, 0o666),
}
_LINKS = {"/dev/ptmx": "pts/ptmx", "/dev/fd": "/proc/self/fd", "/var/run": "../run"}
_HOST = Path("/run/host")


def enter(plan: NodePlan) -> None:
    """Changes to the node's root, with none of the host's files left but those that it binds."""
    root = Path(plan.root)
    linux.mount(root, root, flags=linux.BIND)
    linux.set_flags(root, 0)  # the state directory may be on a nodev or noexec mount
    old = root / _HOST.relative_to("/")
    old.mkdir()
    # Pivoting comes first so that no symbolic link on the node can lead a later step to the host.
    linux.pivot_root(root, old)
    _fill_dev()
    _mount_proc()
    _mount("sysfs", Path("/sys"))
    linux.set_flags("/sys", linux.RDONLY)
    _mount_cgroups(plan.cgroups)
    for link, target in (_LINKS | plan.links).items():
        if not os.path.lexists(link):
            os.makedirs(os.path.dirname(link), exist_ok=True)
            os.symlink(target, link)
    for bind in plan.binds:
        _bind(Path(f"{_HOST}{bind.source}"), Path(bind.target), read_only=bind.read_only)
    linux.detach(_HOST)
    _HOST.rmdir()
    _make_room_for_layers(Path("/var/lib/containerd"))
    # Each mount first leaves the host's peer group, then starts one that pods can join.
    linux.mount("none", "/", flags=linux.REC | linux.PRIVATE)
    linux.mount("none", "/", flags=linux.REC | linux.SHARED)


def _fill_dev() -> None:
    for name, (major, minor, mode) in _DEVICES.items():
        device = Path("/dev", name)
        if not device.exists():
            os.mknod(device, stat.S_IFCHR, os.makedev(major, minor))
            device.chmod(mode)
    _mount("devpts", Path("/dev/pts"), "newinstance,ptmxmode=0666")
    _mount("tmpfs", Path("/dev/shm"))


def _mount_proc() -> None:
    _mount("proc", Path("/proc"))
    for name, value in (_KUBELET_SYSCTLS | {"kernel/random/boot_id": str(uuid.uuid4())}).items():
        stand_in = Path("/run/sandbox/proc", name)
        stand_in.parent.mkdir(parents=True, exist_ok=True)
        stand_in.write_text(f"{value}\n")
        if (sysctl := Path("/proc/sys", name)).exists():
            _bind(stand_in, sysctl, read_only=True)


def _mount_cgroups(groups: list[cgroups.Group]) -> None:
    if not cgroups.unified(groups):
        _mount("tmpfs", cgroups.TOP, "mode=755")
    for group in groups:
        hierarchy = Path(group.hierarchy)
        _bind(Path(f"{_HOST}{group.directory}"), hierarchy, read_only=False)
        if "," in hierarchy.name:
            for controller in hierarchy.name.split(","):
                hierarchy.with_name(controller).symlink_to(hierarchy.name)


def _make_room_for_layers(directory: Path) -> None:
    """Puts `directory` in memory if its file system cannot back an overlay, as overlayfs cannot."""
    probe = directory / "probe"
    for name in ("lower", "upper", "work"):
        (probe / name).mkdir(parents=True, exist_ok=True)
    layers = f"lowerdir={probe}/lower,upperdir={probe}/upper,workdir={probe}/work"
    try:
        linux.mount("overlay", probe, "overlay", options=layers)
    except OSError:
        _mount("tmpfs", directory)
    else:
        linux.detach(probe)


def _mount(type: str, target: Path, options: str = "") -> None:
    target.mkdir(parents=True, exist_ok=True)
    linux.mount(type, target, type, options=options)


def _bind(source: Path, target: Path, *, read_only: bool) -> None:
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir():
            target.mkdir()
        else:
            target.touch()
    linux.mount(source, target, flags=linux.BIND)
    linux.set_flags(target, linux.RDONLY if read_only else 0)
