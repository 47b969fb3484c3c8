"""The checks of a node's container runtime. Each finding prints the change for a person to make."""

import json
import posixpath
from collections.abc import Iterator

from gpuyard.api.gpunode import HostStatus
from gpuyard.api.runtime import VISIBLE_DEVICES_SETTING, RuntimeStatus
from gpuyard.diagnose.doctor.findings import Finding

_WITHOUT_HOOK = (
    "Without the hook, the driver is not in a container's ld.so.cache: `ldconfig -p` misses it, "
    "an older libcuda there can give CUDA error 803, and forward compatibility stays off."
)
_WITHOUT_CDI = f"Pods get their GPUs as plain mounts, which cannot carry a hook. {_WITHOUT_HOOK}"


def examine(host: HostStatus, *where: str, requested: str = "auto") -> Iterator[Finding]:
    """Yields the runtime's findings. `requested` is the injection mode of the install or policy."""
    if host.nvidia_default_runtime:
        yield _default_runtime(host, where)
    if host.runtime.name and host.runtime.cdi != "on" and requested != "mounts":
        yield _no_cdi(host, where, forced=requested == "cdi")
    if host.cdi_hook and host.cdi_hook.failure:
        yield Finding(
            "CdiHookUnavailable",
            f"The CDI hook cannot run on the node: {host.cdi_hook.failure}. {_WITHOUT_HOOK}",
            "Let the node execute programs from /var/lib/gpuyard or /opt. The agent tries again "
            "every ten minutes.",
            where,
            problem=False,
        )


def _default_runtime(host: HostStatus, where: tuple[str, ...]) -> Finding:
    toolkit = host.runtime.leaking_toolkit_config or "/etc/nvidia-container-runtime/config.toml"
    change = f"Put the line `{VISIBLE_DEVICES_SETTING} = false` above the first table of {toolkit}"
    if host.os_id == "bottlerocket":
        change = "Set `settings.nvidia-container-runtime.visible-devices-as-envvar = false`"
    return Finding(
        "NvidiaDefaultRuntime",
        f"{host.nvidia_default_runtime} makes NVIDIA's runtime the default, so a pod that asks "
        "for no GPU sees them all if its image sets NVIDIA_VISIBLE_DEVICES=all, as CUDA images do.",
        f"{change}, once no other device plugin serves the node. That needs no restart, and holds "
        "for new containers. Or make runc or crun the default: gpuyard does not need NVIDIA's.",
        where,
    )


def _no_cdi(host: HostStatus, where: tuple[str, ...], *, forced: bool) -> Finding:
    runtime = host.runtime
    name, effect = runtime.name, _WITHOUT_CDI
    if forced:
        effect = f"So `injection: cdi` is not followed. {effect}"
    match runtime.cdi:
        case "off":
            reason, step = "CdiOff", _turn_on(host)
            cause = f"{name} has CDI off, or does not read specs from /var/run/cdi."
        case "awaiting-restart":
            reason, step = "CdiAwaitsRestart", f"Restart {name}. Running pods go on."
            cause = f"{name}'s config has CDI on, but has changed since {name} started."
        case "unsupported":
            reason, step = "CdiUnsupported", "Upgrade to containerd 1.7.2 or CRI-O 1.28, or later."
            cause = f"This release of {name} takes no CDI devices from kubelet."
        case _:
            reason, step = "CdiUnknown", "If CDI is on, set `injection: cdi` in a GpuPolicy."
            cause = f"Whether {name} has CDI on cannot be read from its config."
            if forced:
                effect = "`injection: cdi` is followed, so if CDI is off, pods get no GPU."
                step = "Run `nvidia-smi` in a GPU pod there. If it fails, use `injection: auto`."
                return Finding(reason, f"{cause} {effect}", step, where, problem=False)
    return Finding(reason, f"{cause} {effect}", step, where, problem=forced)


def _turn_on(host: HostStatus) -> str:
    runtime = host.runtime
    lines = ["enable_cdi = true"] if runtime.name == "containerd" else []
    directories = dict.fromkeys((*(runtime.cdi_spec_dirs or ["/etc/cdi"]), "/var/run/cdi"))
    lines.append(f"cdi_spec_dirs = {json.dumps(list(directories))}")
    settings = " and ".join(f"`{line}`" for line in lines)
    return f"Set {settings} under `[{runtime.config_table}]` in {_place(runtime, host.os_id)}."


def _place(runtime: RuntimeStatus, os_id: str) -> str:
    """Returns the file to edit, and how to apply the edit.

    Some distributions regenerate the runtime's config at each start, so the file is a template.
    """
    file = runtime.config_file
    directory = posixpath.dirname(file)
    if file.endswith("/args/containerd.toml"):
        return f"{directory}/containerd-template.toml, and run `snap restart microk8s`"
    if file.endswith("/agent/etc/containerd/config.toml"):
        template = "config-v3" if "cri.v1.runtime" in runtime.config_table else "config"
        return (
            f"{directory}/{template}.toml.tmpl (a copy of config.toml will do), "
            "and restart k3s or RKE2"
        )
    if os_id == "talos":
        return "/etc/cri/conf.d/20-customization.part, through the machine config"
    if os_id == "bottlerocket":
        return f"{file}. Bottlerocket generates that file, so upgrade to a release with CDI on"
    if os_id == "amzn":
        return "`spec.containerd.config` of the NodeConfig in the user data, and replace the node"
    return f"{file}, and restart {runtime.name}"
