"""A sandbox node: creating its files, booting it, and running commands inside it."""

import os
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import msgspec

from gpuyard.api.names import SIMULATED_LABEL
from gpuyard.errors import GpuyardError
from gpuyard.install.platforms import MICROK8S_LABEL
from gpuyard.model.pods import Taint
from gpuyard.sandbox import rootfs
from gpuyard.sandbox.cluster import agents, cgroups, filesystem, network, node_config, passthrough
from gpuyard.sandbox.cluster.api import Api, is_ready
from gpuyard.sandbox.cluster.plan import Bind, NodePlan, launch
from gpuyard.sandbox.cluster.process import Process
from gpuyard.sandbox.cluster.spec import Layout, NodeSpec
from gpuyard.sandbox.cluster.state import State, empty, save
from gpuyard.sandbox.cluster.waiting import tail, wait
from gpuyard.sandbox.programs import Programs
from gpuyard.sandbox.simulator.machine import Machine
from gpuyard.sandbox.simulator.spec import parse_gpus

_LOGS = "/var/log"
# Beside containerd's store, so that it is lost whenever that is.
_HAS_IMAGES = "/var/lib/containerd/sandbox-images-imported"


class _Record(msgspec.Struct, frozen=True):
    number: int
    host: bool
    labels: dict[str, str]
    layout: Layout
    taints: Sequence[Taint] = ()


class Node:
    """A node of a sandbox. `root` is its file system, without what the node mounts on it."""

    def __init__(self, state: State, name: str) -> None:
        self.name = name
        self.root = state.nodes / name / "root"
        self._state = state
        self._directory = state.nodes / name
        self._process_file = self._directory / "process.json"
        self._record = msgspec.json.decode(
            (self._directory / "node.json").read_bytes(), type=_Record
        )
        self._programs = Programs(Path(state.record().programs))
        self._cgroups = cgroups.below(state.record().cgroups, f"node-{name}")
        self._api = Api(state)

    @staticmethod
    def all(state: State) -> list["Node"]:
        """Returns the sandbox's nodes, in order of name."""
        nodes = []
        for directory in sorted(state.nodes.glob("*")):
            with suppress(FileNotFoundError):  # It is being made or removed.
                nodes.append(Node(state, directory.name))
        return nodes

    @staticmethod
    def create(state: State, spec: NodeSpec) -> "Node":
        """Makes a node's files. It joins the cluster with `boot`, `join` and `wait_until_ready`."""
        gpus = parse_gpus(spec.gpus)
        programs = Programs(Path(state.record().programs))
        labels = {**spec.labels, **({SIMULATED_LABEL: "true"} if gpus.cards else {})}
        if spec.layout == "microk8s":
            labels[MICROK8S_LABEL] = "true"
        directory = state.nodes / spec.name
        with state.lock():
            number = _free_number(state, spec.name)
            empty(directory)
            root = directory / "root"
            root.mkdir(parents=True)
            rootfs.populate(root, programs)
            node_config.write(root, spec, network.Link(number), state, programs)
            if gpus.host:
                passthrough.mark_read_only(root)
            else:
                driver = spec.driver if gpus.cards else None
                Machine.create(root, gpus.cards, seed=spec.name, driver=driver)
            record = _Record(number, gpus.host, labels, spec.layout, spec.taints)
            save(directory / "node.json", record)
            return Node(state, spec.name)

    @staticmethod
    def add(state: State, spec: NodeSpec) -> "Node":
        """Creates and boots a node, and waits until it is Ready.

        A failure leaves nothing behind.
        """
        node = Node.create(state, spec)
        try:
            node.boot()
            node.join()
            node.wait_until_ready()
        except BaseException:
            node.remove()
            raise
        return node

    @property
    def machine(self) -> Machine:
        """The node's simulated hardware, for injecting faults or changing the driver."""
        if self._record.host:
            raise GpuyardError(
                f"Node {self.name} has this machine's real GPUs, which the sandbox never alters.",
                "Use a node with simulated GPUs.",
            )
        return Machine(self.root)

    def run(
        self, argv: Sequence[str], *, stdin: IO[bytes] | None = None, check: bool = True
    ) -> "subprocess.CompletedProcess[str]":
        """Runs a command as root inside the node, and captures what it prints."""
        pid = self._first_process().pid
        enter = [str(self._programs.path("busybox")), "nsenter", f"-t{pid}", "-m", "-u", "-i"]
        result = subprocess.run(
            [*enter, "-n", "-p", "--", _which(argv[0], pid), *argv[1:]],
            stdin=stdin or subprocess.DEVNULL,
            env={"PATH": rootfs.PATH},
            capture_output=True,
            text=True,
            errors="replace",
        )
        if check and result.returncode:
            raise GpuyardError(
                f"`{' '.join(argv)}` failed on node {self.name}: {result.stderr.strip()}"
            )
        return result

    def reboot(self) -> None:
        """Kills everything on the node, boots it, and waits until the Node is Ready again."""
        with self._state.lock():
            self._power_off()
        self.boot()
        self.join()
        self.wait_until_ready()

    def restart(self, what: str) -> None:
        """Restarts `kubelet`, `containerd` or the `agent`, and waits until it is ready again."""
        self._first_process()
        if what == "agent":
            agents.restart(self._api, self.name)
        elif what == "kubelet":
            pid_file = self._path(f"{_LOGS}/kubelet.pid")
            old = pid_file.read_text()
            self.run(["kill", old])
            health = f"/api/v1/nodes/{self.name}/proxy/healthz"
            self._wait("kubelet", lambda: pid_file.read_text() != old and self._api.get(health))
        elif what == "containerd":
            pid_file = self._path(f"{_LOGS}/containerd.pid")
            old = pid_file.read_text()
            self.run(["kill", old])
            self._wait("containerd", lambda: pid_file.read_text() != old)
            self.run([node_config.program(self._programs, "ctr"), "version"])
        else:
            raise ValueError(f"cannot restart {what!r}")

    def boot(self) -> None:
        """Starts the node's containerd and imports the images. Kubelet waits for `join`."""
        with self._state.lock() as lock:
            control_plane = self._state.first_process()
            if Process.recorded(self._process_file):
                raise GpuyardError(f"Another command is booting node {self.name}.")
            if not self._directory.exists():
                raise GpuyardError(f"Another command removed node {self.name}.")
            binds, links = self._power_on()
            cgroups.create(self._cgroups)
            link = network.Link(self._record.number)
            plan = NodePlan(
                process_file=str(self._process_file),
                lock=lock,
                cgroups=self._cgroups,
                services=node_config.services(
                    self._programs, link, self._record.layout, self._record.labels
                ),
                logs=_LOGS,
                path=rootfs.PATH,
                name=self.name,
                number=self._record.number,
                control_plane=control_plane.pid,
                root=str(self.root),
                binds=binds,
                links=links,
            )
            launch(f"node {self.name}", plan)
        self._wait("containerd", self._path(node_config.CONTAINERD_SOCKET).exists)
        if self.run(["test", "-e", _HAS_IMAGES], check=False).returncode:
            for archive in sorted(self._state.images.glob("*.tar")):
                self.import_images(archive)
            self.run(["touch", _HAS_IMAGES])

    def join(self) -> None:
        """Lets kubelet start and register, and adds the labels that it may not set."""
        path, labels = f"/api/v1/nodes/{self.name}", self._record.labels
        is_new = self._api.get(path) is None
        if is_new:  # Kubelet would try a bad label or taint for ever.
            spec = {"taints": msgspec.to_builtins(self._record.taints)}
            trial = {"metadata": {"name": self.name, "labels": labels}, "spec": spec}
            self._api.send("POST", "/api/v1/nodes?dryRun=All", trial)
        self._path(node_config.KUBELET_GATE).touch()
        if is_new and (reserved := node_config.reserved(labels)):
            self._wait("kubelet", lambda: self._api.get(path))
            self._api.send("PATCH", path, {"metadata": {"labels": reserved}})

    def wait_until_ready(self) -> None:
        """Waits until the Node is Ready in its current boot, and can take pods."""
        boot_id = self._path(filesystem.BOOT_ID).read_text().strip()

        def ready() -> bool:
            node = self._api.get(f"/api/v1/nodes/{self.name}") or {}
            taints = {taint["key"] for taint in node.get("spec", {}).get("taints", ())}
            return (
                is_ready(node)
                and node["status"]["nodeInfo"]["bootID"] == boot_id
                and not taints & {"node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"}
            )

        self._wait("kubelet", ready)

    def import_images(self, archive: Path) -> None:
        """Imports an image archive into the node's containerd."""
        ctr = node_config.program(self._programs, "ctr")
        with archive.open("rb") as content:
            self.run([ctr, "-n", "k8s.io", "images", "import", "-"], stdin=content)

    def remove(self) -> None:
        """Kills the node, and deletes its files and its Node object.

        This is safe to repeat, and safe while another thread boots the node, whose boot then fails.
        """
        with self._state.lock():
            self._power_off()
            empty(self._directory)
            with suppress(FileNotFoundError):
                self._directory.rmdir()
        # Unlike a request by name, this one succeeds if the Node is gone.
        self._api.send("DELETE", f"/api/v1/nodes?fieldSelector=metadata.name={self.name}")

    def _power_on(self) -> tuple[list[Bind], dict[str, str]]:
        """Clears what a boot clears. Returns the mounts and links that the node needs."""
        for name in ("/dev", "/run"):
            empty(self._path(name))
        for name in ("/dev", "/run", _LOGS):
            self._path(name).mkdir(parents=True, exist_ok=True)
        binds = [Bind(str(Path(each).resolve()), each) for each in self._state.record().mounts]
        binds.append(Bind(str(self._programs.directory.resolve()), rootfs.PROGRAMS))
        if self._record.host:
            passthrough.copy_devices(Path("/dev"), self._path("/dev"))
            passthrough.share_kernel_log(self._path("/dev"))
            driver, links = passthrough.mirror(passthrough.driver_files())
            return binds + driver, links
        self.machine.boot()
        for source, target in self.machine.mounts():
            binds.append(Bind(str(source.resolve()), target, read_only=False))
        return binds, {}

    def _power_off(self) -> None:
        if process := Process.recorded(self._process_file):
            process.kill()
        cgroups.remove(self._cgroups)

    def _first_process(self) -> Process:
        self._state.first_process()
        process = Process.recorded(self._process_file)
        if process is None:
            raise GpuyardError(
                f"Node {self.name} is not running.",
                f"Run `gpuyard sandbox reboot --name {self._state.name} {self.name}`.",
            )
        return process

    def _wait(self, service: str, done: Callable[[], object]) -> None:
        wait(
            f"{service} on node {self.name}",
            lambda: self._first_process() and done(),
            lambda: tail(self._path(f"{_LOGS}/{service}.log")),
        )

    def _path(self, path: str) -> Path:
        return Path(f"{self.root}{path}")


def _which(command: str, pid: int) -> str:
    """Returns a command's path on the node.

    Given a bare name, busybox would run its own applet, even a real modprobe.
    """
    if "/" in command:
        return command
    paths = [f"{directory}/{command}" for directory in rootfs.PATH.split(":")]
    return next((path for path in paths if os.path.lexists(f"/proc/{pid}/root{path}")), paths[-1])


def _free_number(state: State, name: str) -> int:
    nodes = Node.all(state)
    if any(node.name == name for node in nodes):
        raise GpuyardError(f"Sandbox {state.name} has a node {name}.", "Choose another name.")
    free = set(range(1, network.MAX_NODES + 1)) - {node._record.number for node in nodes}
    if not free:
        raise GpuyardError(f"A sandbox has room for {network.MAX_NODES} nodes.")
    return min(free)
