"""The boot plan of a control plane or node, and the launch of its first process (PID 1)."""

import subprocess
import sys
from collections.abc import Sequence

import msgspec

from gpuyard.errors import GpuyardError
from gpuyard.sandbox.cluster.cgroups import Group

STARTED = b"started"


class Service(msgspec.Struct, frozen=True):
    """A program to keep running. It starts once `after_port` is open or `after_path` exists."""

    name: str
    argv: list[str]
    after_port: int | None = None
    after_path: str | None = None


class Bind(msgspec.Struct, frozen=True):
    """A bind mount of a host path into a node."""

    source: str  # on the host, with no symbolic link in it
    target: str  # on the node
    read_only: bool = True


class Plan(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """What a first process sets up and runs. `boot` reads the plan from its standard input."""

    process_file: str
    lock: int  # an inherited descriptor, to close once `process_file` is written
    cgroups: list[Group]
    services: list[Service]
    logs: str  # a directory, as the first process sees it
    path: str


class ControlPlanePlan(Plan, frozen=True, kw_only=True):
    """The plan of the control plane's first process."""

    listener: int  # an inherited socket on the host's loopback, to relay to the API server


class NodePlan(Plan, frozen=True, kw_only=True):
    """The plan of a node's first process."""

    name: str
    number: int
    control_plane: int  # the pid of its first process
    root: str
    binds: list[Bind]
    links: dict[str, str]


def launch(what: str, plan: Plan, descriptors: Sequence[int] = ()) -> None:
    """Starts a first process, and returns once it is in its namespaces. It outlives the caller."""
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
