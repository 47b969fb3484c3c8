"""The init program of a control plane or a node: creates its namespaces, and becomes their PID 1.

The sandbox's code calls a PID 1 a "first process". A node's PID namespace is inside the control
plane's, so killing the control plane's first process ends the whole sandbox. The cloud controller's
process stays outside, and then exits by itself.
"""

import os
import socket
import sys
import traceback
from pathlib import Path

import msgspec

from gpuyard.errors import GpuyardError
from gpuyard.sandbox.cluster import (
    cgroups,
    cloud_controller,
    filesystem,
    linux,
    network,
    relay,
    state,
    supervisor,
)
from gpuyard.sandbox.cluster.plan import STARTED, ControlPlanePlan, NodePlan, Plan
from gpuyard.sandbox.cluster.process import Process

# All that the cluster's programs get of the caller's environment.
_GO_TUNING = ("GOGC", "GOMAXPROCS")


def _boot_control_plane(plan: ControlPlanePlan) -> None:
    _fork_cloud(plan)
    network.enter_control_plane()
    _become_first_process(plan)
    linux.mount("proc", "/proc", "proc")
    relay.start(socket.socket(fileno=plan.listener), network.API_PORT)


def _fork_cloud(plan: ControlPlanePlan) -> None:
    """Forks the cloud controller. A new interpreter would cost each sandbox time and memory."""
    if os.fork():
        return
    try:
        sandbox = state.State(Path(plan.process_file).parent)
        state.save(sandbox.cloud_process_file, Process.find("self"))
        os.close(plan.lock)
        os.close(plan.listener)
        _redirect_output(sandbox.logs / "cloud.log")
        with sandbox.lock():
            pass  # Now the first process is on record, or will never be.
        cloud_controller.run(sandbox)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)  # with no wait for threads that boot nodes


def _boot_node(plan: NodePlan) -> None:
    network.enter_node(network.Link(plan.number), plan.control_plane)
    with linux.namespace(plan.control_plane, "pid") as outer:
        linux.setns(outer, linux.NEWPID)
    # Only children enter that namespace. The child is waited for, since a zombie that is left to
    # the host would keep the namespace from ever ending.
    if os.fork():
        os.wait()
        os._exit(0)
    _become_first_process(plan)
    socket.sethostname(plan.name)
    filesystem.enter(plan)
    linux.forbid_module_changes()


def _become_first_process(plan: Plan) -> None:
    linux.unshare(linux.NEWPID)
    if os.fork():
        os._exit(0)
    # /proc is still the host's, so it gives the pid that the host knows.
    state.save(Path(plan.process_file), Process.find("self"))
    os.close(plan.lock)
    linux.unshare(linux.NEWNS | linux.NEWUTS | linux.NEWIPC | linux.NEWCGROUP)
    linux.mount("none", "/", flags=linux.REC | linux.SLAVE)  # from here no mount reaches the host


def _redirect_output(log_file: Path) -> None:
    log = os.open(log_file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    null = os.open(os.devnull, os.O_RDONLY)
    for source, target in ((null, 0), (log, 1), (log, 2)):
        os.dup2(source, target)


def main() -> None:
    plan = msgspec.json.decode(sys.stdin.buffer.read(), type=ControlPlanePlan | NodePlan)
    try:
        cgroups.join(plan.cgroups)
        if isinstance(plan, NodePlan):
            _boot_node(plan)
        else:
            _boot_control_plane(plan)
    except PermissionError as error:
        sys.exit(f"{error}. In a container, the sandbox needs it to be privileged.")
    except (GpuyardError, OSError) as error:
        sys.exit(str(error))
    os.write(1, STARTED)
    _redirect_output(Path(plan.logs, "init.log"))
    tuning = {name: os.environ[name] for name in _GO_TUNING if name in os.environ}
    supervisor.run(plan.services, Path(plan.logs), {"PATH": plan.path, **tuning})


if __name__ == "__main__":
    main()
