"""Reads the status of the container runtime that runs pods: CDI, handlers and NVIDIA's runtime."""

import contextlib
import posixpath
import re
from collections.abc import Callable

from msgspec.structs import replace

from gpuyard.api.runtime import VISIBLE_DEVICES_SETTING, CdiState, RuntimeStatus
from gpuyard.host.root import Root
from gpuyard.host.runtime import config as configs
from gpuyard.host.runtime import daemons
from gpuyard.host.runtime.config import Config, Table, strings, table_at
from gpuyard.host.runtime.daemons import Daemon

_CONTAINERD_CONFIG = "/etc/containerd/config.toml"
_CRIO_CONFIG, _CRIO_DROP_INS = "/etc/crio/crio.conf", "/etc/crio/crio.conf.d"
# Where to look if no runtime process is visible. Distributions that bring their own containerd come
# first, as another containerd beside theirs runs no pods.
_USUAL_CONFIGS = (
    ("containerd", "/var/snap/microk8s/current/args/containerd.toml"),
    ("containerd", "/var/lib/rancher/k3s/agent/etc/containerd/config.toml"),
    ("containerd", "/var/lib/rancher/rke2/agent/etc/containerd/config.toml"),
    ("containerd", "/etc/cri/containerd.toml"),
    ("cri-o", _CRIO_CONFIG),
    ("cri-o", _CRIO_DROP_INS),
    ("containerd", _CONTAINERD_CONFIG),
)
_SPEC_DIRECTORIES = {"/run/cdi", "/var/run/cdi"}
# The first release that takes CDI devices from kubelet's CRI field.
_FIRST_WITH_CDI = {"containerd": (1, 7, 2), "cri-o": (1, 28, 0)}
_TOOLKIT_CONFIG = "/etc/nvidia-container-runtime/config.toml"
# A process's start is known to a clock tick, and k3s writes the config just before it.
_CLOCK_SLACK_SECONDS = 0.05


class RuntimeReader:
    """Reads the runtime's status. Later reads are cheap for as long as its process lives."""

    def __init__(self, root: Root) -> None:
        self._root = root
        self._version = ""
        self._daemon: Daemon | None = None
        self._release: tuple[int, ...] = ()
        # The CDI state of the config that the running process started with, if that was seen.
        self._cdi_at_start: CdiState | None = None

    def read(self, version: str = "") -> RuntimeStatus:
        """Returns the runtime's status.

        `version` is the Node's `containerRuntimeVersion`, such as `containerd://2.1.4`, if that is
        known.
        """
        root, name = self._root, version.partition("://")[0]
        if name and name not in _FIRST_WITH_CDI:
            return RuntimeStatus(name=name)
        if version != self._version or not (self._daemon and self._daemon.is_running(root)):
            self._find_daemon(name, version)
        if daemon := self._daemon:
            name, config = daemon.runtime, _config_of(root, daemon, self._release)
        elif usual := _usual_config(root, name, self._release):
            name, config = usual
        else:
            return RuntimeStatus(name=name)
        status = _status(root, name, self._release, config)
        return replace(status, cdi=self._effective_cdi(status.cdi, config))

    def _find_daemon(self, name: str, version: str) -> None:
        root = self._root
        numbers = re.search(r"://v?(\d+)\.(\d+)\.(\d+)", version)
        reported = tuple(map(int, numbers.groups())) if numbers else ()

        def release(daemon: Daemon) -> tuple[int, ...]:
            if reported or daemon.runtime != "containerd":
                return reported
            return daemons.containerd_release(root, daemon)

        daemon = _daemon_serving_pods(root, name, release)
        self._version, self._daemon, self._cdi_at_start = version, daemon, None
        self._release = release(daemon) if daemon else reported

    def _effective_cdi(self, on_disk: CdiState, config: Config) -> CdiState:
        """Returns the running process's CDI state, which a later edit of its config does not
        change.
        """
        daemon = self._daemon
        if not daemon or (daemon.runtime == "cri-o" and "cdi_spec_dirs" not in config.settings):
            return on_disk
        if _last_change(self._root, config) <= daemon.started + _CLOCK_SLACK_SECONDS:
            self._cdi_at_start = self._cdi_at_start or on_disk
        if self._cdi_at_start == "on":
            return "on"
        return "awaiting-restart" if on_disk == "on" else on_disk


def _daemon_serving_pods(
    root: Root, name: str, release: Callable[[Daemon], tuple[int, ...]]
) -> Daemon | None:
    """Returns the runtime process that runs pods.

    Docker, Talos and Bottlerocket each run a second containerd, which runs no pods.
    """
    running, sockets = daemons.find(root)
    ranked = []
    for daemon in running:
        if name in ("", daemon.runtime):
            config = _config_of(root, daemon, release(daemon))
            socket = root.resolve(daemon.option("address", "a") or config.socket)
            has_pods = daemon.runtime == "containerd" and socket in sockets
            if config.serves_pods:
                ranked.append(((has_pods, _CONTAINERD_CONFIG not in config.sources), daemon))
    return max(ranked, key=lambda each: each[0])[1] if ranked else None


def _config_of(root: Root, daemon: Daemon, release: tuple[int, ...]) -> Config:
    path = daemon.option("config", "c")
    if daemon.runtime == "cri-o":
        drop_ins = daemon.option("config-dir", "d") or _CRIO_DROP_INS
        return configs.crio(root, _CRIO_CONFIG if path is None else path, drop_ins)
    # k3s blanks containerd's command line. The program and its config share a data directory.
    if not path and (rancher := re.fullmatch(r"(.+)/data/[^/]+/bin/[^/]+", daemon.program)):
        path = f"{rancher[1]}/agent/etc/containerd/config.toml"
    if path and not path.startswith("/"):
        path = posixpath.join(root.resolve(f"/proc/{daemon.pid}/cwd"), path)
    config = configs.containerd(root, path or _CONTAINERD_CONFIG, release)
    # containerd does not start if its --config file is missing. So a missing file must be in
    # another mount namespace, where it cannot be read.
    config.readable &= not path or root.locate(path).exists()
    return config


def _usual_config(root: Root, name: str, release: tuple[int, ...]) -> tuple[str, Config] | None:
    for runtime, path in _USUAL_CONFIGS:
        if name in ("", runtime) and root.locate(path).exists():
            if runtime == "cri-o":
                return runtime, configs.crio(root, _CRIO_CONFIG, _CRIO_DROP_INS)
            return runtime, configs.containerd(root, path, release)
    return None


def _last_change(root: Root, config: Config) -> float:
    """Returns when a config file last changed, by ctime, since `mv` and `cp -p` keep the mtime."""
    latest = 0.0
    for path in config.sources:
        with contextlib.suppress(OSError):
            latest = max(latest, root.locate(path).stat().st_ctime)
    return latest


def _status(root: Root, name: str, release: tuple[int, ...], config: Config) -> RuntimeStatus:
    if not config.readable:
        return RuntimeStatus(name=name, config_file=config.file, config_table=config.table)
    if name == "cri-o":
        built_in = "runc" if () < release < (1, 31) else "crun"
        default_key: tuple[str, ...] = ("default_runtime",)
        handlers: Table = {built_in: {}} | table_at(config.settings, "runtimes")
    else:
        built_in = "runc"
        default_key = ("containerd", "default_runtime_name")
        handlers = table_at(config.settings, "containerd", "runtimes") or {built_in: {}}
    default = str(table_at(config.settings, *default_key[:-1]).get(default_key[-1]) or built_in)
    handler = table_at(handlers, default)
    program = str(table_at(handler, "options").get("BinaryName") or handler.get("runtime_path", ""))
    is_nvidias = "nvidia" in (program or default)
    return RuntimeStatus(
        name=name,
        config_file=config.file,
        config_table=config.table,
        cdi=_cdi(name, release, config),
        cdi_spec_dirs=tuple(strings(config.settings.get("cdi_spec_dirs"))),
        handlers=tuple(sorted(handlers)),
        default_handler=default,
        default_handler_file=config.source_of(*default_key) or config.file,
        leaking_toolkit_config=_leaking_toolkit_config(root, program) if is_nvidias else "",
    )


def _cdi(name: str, release: tuple[int, ...], config: Config) -> CdiState:
    if () < release < _FIRST_WITH_CDI[name]:
        return "unsupported"
    if name == "containerd":
        enabled = config.settings.get("enable_cdi")
        only_containerd_2_reads = config.settings and "cri.v1.runtime" in config.table
        if enabled is None and not release and not only_containerd_2_reads:
            return "unknown"
        if enabled is False or (enabled is None and () < release < (2,)):
            return "off"
    directories = strings(config.settings.get("cdi_spec_dirs", ["/var/run/cdi"]))
    return "on" if _SPEC_DIRECTORIES & set(map(posixpath.normpath, directories)) else "off"


def _leaking_toolkit_config(root: Root, program: str) -> str:
    """Returns the NVIDIA Container Toolkit's config if it lets any image take GPUs, or ""."""
    # The GPU Operator's copy of the toolkit keeps its config beside its programs.
    beside = f"{posixpath.dirname(program)}/.config/nvidia-container-runtime/config.toml"
    path = beside if root.locate(beside).exists() else _TOOLKIT_CONFIG
    obeys = Config(file=path, table="").load(root, path).get(VISIBLE_DEVICES_SETTING, True)
    return path if obeys else ""
