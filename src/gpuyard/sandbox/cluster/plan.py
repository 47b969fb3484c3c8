"""What a first process is told to do, and how one is started."""

import subprocess
import sys
from collections.abc import Sequence

import msgspec

from gpuyard.errors import GpuyardError
from gpuyard.sandbox.cluster.cgroups import Group

STARTED = b"started"


class Service(msgspec.Struct, frozen=True):
    """A program that is kept running, though not before the port is open or the path exists."""

    name: str
    argv: list[str]
    after_port: int | None = None
    after_path: str | None = None


class Bind(msgspec.Struct, frozen=True):
    source: str  # on the host, with no symbolic link in it
    target: str  # on the node
    read_only: bool = True


class Plan(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    process_file: str
    lock: int  # an inherited descriptor, to close once `process_file` is written
    cgroups: list[Group]
    services: list[Service]
    logs: str  # a directory, as the first process sees it
    path: str


class ControlPlanePlan(Plan, frozen=True, kw_only=True):
    listener: int  # an inherited socket on the host's loopback, to relay to the API server


class NodePlan(Plan, frozen=True, kw_only=True):
    name: str
    number: int
    control_plane: int  # the pid of its first process
    root: str
    binds: list[Bind]
    links: dict[str, str]


def launch(what: str, plan: Plan, descriptors: Sequence[int] = ()) -> None:
    """Returns when the plan's first process is in its namespaces. It outlives this process."""
    result = subprocess.run(
        [sys.executable, "-m", f"{__package__}.boot"],
        input=msgspec.json.encode(plan),
        capture_output=True,
        cwd="/",
        umask=0o022,
        start_new_session=True,
        pass_fds=[plan.lock, *descriptors],
    )
    if result.stdout != STARTED:
        raise GpuyardError(f"Cannot start {what}.", result.stderr.decode(errors="replace").strip())
