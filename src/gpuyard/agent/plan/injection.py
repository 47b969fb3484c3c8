"""Decides how GPUs get into containers, and which files the node needs for that."""

from msgspec.structs import replace

from gpuyard.agent.desired import InjectionMode, InjectionPlan, NodeFiles
from gpuyard.agent.observed import Observed
from gpuyard.api.policy import PolicySpec
from gpuyard.api.runtime import CdiState
from gpuyard.model.hardware import Hardware


def choose_mode(requested: str, cdi: CdiState) -> InjectionMode:
    """Returns CDI only where the runtime has it on. Otherwise containerd gives the pod no GPU.

    A request for `cdi` decides only where the runtime's config cannot be read.
    """
    usable = cdi == "on" or (cdi == "unknown" and requested == "cdi")
    return "cdi" if usable and requested != "mounts" else "mounts"


def plan_injection(observed: Observed, hardware: Hardware, policy: PolicySpec) -> InjectionPlan:
    """Returns the injection mode and the files to write. Devices wait for those files."""
    runtime, state, scan = observed.host.runtime, observed.injection, observed.scan
    requested = observed.default_injection if policy.injection == "auto" else policy.injection
    mode = choose_mode(requested, runtime.cdi)
    driver_files = None if hardware.problem else scan.driver_files
    install_hook = state.hook_requested or (driver_files is not None and mode == "cdi")
    plan = InjectionPlan(
        requested=requested, mode=mode, runtime=runtime.name, install_hook=install_hook
    )
    if install_hook and not state.hook:
        # Until the hook is tested, containers start by the CDI spec that the last agent wrote.
        return replace(plan, ready=False)
    if not driver_files:
        return plan
    files = NodeFiles(driver_files, hardware.cards, state.hook, policy.extra_devices, scan.number)
    return replace(plan, files=files, ready=files == state.files, problem=state.problem)
