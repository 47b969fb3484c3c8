"""The sandbox's control groups: one below the caller's own in every mounted hierarchy."""

import errno
import os
from collections.abc import Iterable
from pathlib import Path

import msgspec

from gpuyard.errors import GpuyardError
from gpuyard.sandbox.cluster import linux
from gpuyard.sandbox.cluster.waiting import wait

TOP = Path("/sys/fs/cgroup")


class Group(msgspec.Struct, frozen=True):
    """A control group's directory in one cgroup hierarchy."""

    hierarchy: str  # where that is mounted, on the host and on nodes alike
    directory: str


def own() -> list[Group]:
    """Returns the groups that this process is in."""
    groups = locate(Path("/proc/self/cgroup").read_text(), linux.mount_table())
    if not groups:
        raise GpuyardError(
            f"No cgroup file system is mounted at {TOP}.",
            f"Kubelet needs one: run `mount -t cgroup2 none {TOP}`.",
        )
    return groups


def locate(membership: str, mounts: list[linux.Mount]) -> list[Group]:
    """Returns the groups that the lines of /proc/self/cgroup name, given the mount table."""
    visible = {each.point: each for each in mounts if each.point.is_relative_to(TOP)}
    if TOP in visible and visible[TOP].type == "cgroup2":
        visible = {TOP: visible[TOP]}
    groups = []
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        for mount in visible.values():
            if controllers:
                matches = mount.type == "cgroup" and mount.options >= set(controllers.split(","))
            else:
                matches = mount.type == "cgroup2"
            if matches and Path(path).is_relative_to(mount.root):
                directory = mount.point / Path(path).relative_to(mount.root)
                groups.append(Group(str(mount.point), str(directory)))
                break
    return groups


def below(groups: Iterable[Group], name: str) -> list[Group]:
    """Returns the child group `name` of each group."""
    return [Group(group.hierarchy, f"{group.directory}/{name}") for group in groups]


def unified(groups: Iterable[Group]) -> bool:
    """Whether this is cgroup v2 alone, rather than v1 or the hybrid of both."""
    return any(Path(group.hierarchy) == TOP for group in groups)


def create(groups: Iterable[Group]) -> None:
    """Creates the groups' directories."""
    for group in groups:
        directory = Path(group.directory)
        try:
            directory.mkdir(exist_ok=True)
        except OSError as error:
            raise GpuyardError(
                f"Cannot create the cgroup {directory}: {error.strerror}.",
                "In a container, the sandbox needs it to be privileged.",
            ) from error
        # A new v1 cpuset has no processors and no memory, and admits no process until it does.
        if Path(group.hierarchy) != TOP and (directory / "cpuset.cpus").exists():
            for name in ("cpuset.cpus", "cpuset.mems"):
                (directory / name).write_text((directory.parent / name).read_text())


def join(groups: Iterable[Group]) -> None:
    """Moves this process into the groups."""
    for group in groups:
        Path(group.directory, "cgroup.procs").write_text("0")


def remove(groups: list[Group]) -> None:
    """Removes the groups and all below them, as soon as their killed processes have left."""
    wait(
        "the sandbox's cgroups to empty",
        lambda: all(_try_remove(group.directory) for group in groups),
        lambda: f"See the cgroup.procs files below {groups[0].directory} for what remains.",
    )


def _try_remove(top: str) -> bool:
    for directory, _, _ in os.walk(top, topdown=False):
        try:
            os.rmdir(directory)
        except OSError as error:
            if error.errno == errno.EBUSY:
                return False
            if error.errno != errno.ENOENT:
                raise
    return True
