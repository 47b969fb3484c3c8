"""What a running sandbox offers, on one with two nodes that starts with nothing installed."""

import gzip
import json
import os
import stat
import subprocess
import sys
import tarfile
from pathlib import Path
from unittest import mock

import pytest

from gpuyard.api.names import SIMULATED_LABEL
from gpuyard.errors import GpuyardError
from gpuyard.sandbox import images
from gpuyard.sandbox.cluster import NodeSpec, Sandbox, agents, passthrough, waiting
from gpuyard.sandbox.cluster.api import Api
from gpuyard.sandbox.cluster.state import State
from gpuyard.sandbox.cluster.waiting import wait
from gpuyard.sandbox.programs import Programs

pytestmark = pytest.mark.slow

GPUYARD = Path(sys.executable).with_name("gpuyard")
SERVE = "mkdir /www; hostname > /www/index.html; echo serving; exec httpd -f -p 8080 -h /www"
ASK_THE_API = """
import os, ssl, urllib.request, urllib.error
account = "/var/run/secrets/kubernetes.io/serviceaccount"
tls = ssl.create_default_context(cafile=f"{account}/ca.crt")
headers = {"Authorization": "Bearer " + open(f"{account}/token").read()}
server = "https://{KUBERNETES_SERVICE_HOST}:{KUBERNETES_SERVICE_PORT}".format(**os.environ)
for path in ("/api", "/api/v1/secrets"):
    try:
        print(urllib.request.urlopen(urllib.request.Request(server + path, None, headers),
                                     context=tls).status)
    except urllib.error.HTTPError as error:
        print(error.code)
"""


@pytest.fixture(scope="module")
def mounted(tmp_path_factory):
    directory = tmp_path_factory.mktemp("with space")
    (directory / "greeting").write_text("hello")
    return directory


@pytest.fixture(scope="module")
def sandbox(start_sandbox, mounted):
    nodes = (
        NodeSpec("gpu", "t4:1", labels={"node-role.kubernetes.io/gpu": ""}),
        NodeSpec("cpu", "none"),
    )
    with (
        mock.patch.dict(os.environ, GOGC="399", TOKEN="private"),
        start_sandbox(*nodes, install=False, mounts=[mounted]) as sandbox,
    ):
        yield sandbox


def start_pod(sandbox, name, node, command, *, image=images.BUSYBOX, container=None, **spec):
    main = {"name": "main", "image": image, "command": command, **(container or {})}
    spec |= {"nodeName": node, "restartPolicy": "Never", "containers": [main]}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
    sandbox.kubectl("create", "-f-", stdin=json.dumps(pod))


def get(sandbox, what):
    return json.loads(sandbox.kubectl("get", what, "-ojson").stdout)


def wait_for_pod(sandbox, name, *phases):
    wait(
        f"pod {name}",
        lambda: get(sandbox, f"pod/{name}")["status"]["phase"] in phases,
        lambda: sandbox.kubectl("describe", "pod", name).stdout,
    )


def output_of(sandbox, name, *args, **options):
    start_pod(sandbox, name, *args, **options)
    wait_for_pod(sandbox, name, "Succeeded", "Failed")
    return sandbox.kubectl("logs", name).stdout


def cli(sandbox, verb, *args, stdin=""):
    argv = [GPUYARD, "sandbox", verb, "--name", sandbox.name, *args]
    return subprocess.run(argv, input=stdin, capture_output=True, text=True)


@pytest.fixture(scope="module")
def servers(sandbox):
    """The addresses of a web server on each node."""
    for node in ("gpu", "cpu"):
        start_pod(sandbox, f"on-{node}", node, ["sh", "-c", SERVE])
    for node in ("gpu", "cpu"):
        wait_for_pod(sandbox, f"on-{node}", "Running")
    return {node: get(sandbox, f"pod/on-{node}")["status"]["podIP"] for node in ("gpu", "cpu")}


def test_nodes_are_distinct_machines_with_their_labels(sandbox):
    gpu, cpu = get(sandbox, "node/gpu"), get(sandbox, "node/cpu")
    for key in ("bootID", "machineID"):
        assert gpu["status"]["nodeInfo"][key] != cpu["status"]["nodeInfo"][key]
    assert gpu["metadata"]["labels"][SIMULATED_LABEL] == "true"
    assert "node-role.kubernetes.io/gpu" in gpu["metadata"]["labels"]
    assert SIMULATED_LABEL not in cpu["metadata"]["labels"]
    vendors = ["sh", "-c", "cat /sys/bus/pci/devices/*/vendor"]
    assert "0x10de" in sandbox.node("gpu").run(vendors).stdout
    assert "0x10de" not in sandbox.node("cpu").run(vendors, check=False).stdout


def test_pods_reach_each_other_and_the_api_server_reaches_them(sandbox, servers):
    fetched = sandbox.kubectl("exec", "on-gpu", "--", "wget", "-qO-", f"{servers['cpu']}:8080")
    assert fetched.stdout == "on-cpu\n"
    proxied = sandbox.kubectl("get", "--raw", "/api/v1/namespaces/default/pods/on-gpu:8080/proxy/")
    assert proxied.stdout == "on-gpu\n"
    assert sandbox.kubectl("logs", "on-cpu").stdout == "serving\n"


@pytest.mark.parametrize("network", ["pod", "host"])
def test_pods_reach_the_api_under_tls_and_rbac(sandbox, network):
    command = ["python3", "-c", ASK_THE_API]
    options = {"image": sandbox.images.gpuyard, "hostNetwork": network == "host"}
    assert output_of(sandbox, f"api-{network}", "cpu", command, **options).split() == ["200", "403"]


def test_a_kubelet_may_change_only_its_own_node(sandbox):
    config = f"--kubeconfig={sandbox.node('cpu').root}/etc/kubernetes/kubelet.conf"
    patch = [config, f"--server={sandbox.connection().server}", "patch", "node"]
    note = '-p={"metadata": {"annotations": {"note": "x"}}}'
    sandbox.kubectl(*patch, "cpu", note)
    assert "Forbidden" in sandbox.kubectl(*patch, "gpu", note, check=False).stderr


def test_the_programs_inherit_the_tuning_of_go_and_nothing_else(sandbox):
    read = "tr '\\0' '\\n' < /proc/$(pidof kubelet)/environ"
    printed = sandbox.node("cpu").run(["sh", "-c", read]).stdout
    inherited = dict(line.split("=", 1) for line in printed.splitlines())
    assert inherited.keys() - {"GOMAXPROCS"} == {"PATH", "GOGC"}
    assert inherited["GOGC"] == "399"


def test_no_route_leads_out(sandbox, servers):
    on_node = sandbox.node("gpu").run(["ip", "route"]).stdout
    in_pod = sandbox.kubectl("exec", "on-gpu", "--", "ip", "route").stdout
    for routes in (on_node, in_pod):
        assert {line[:3] for line in routes.splitlines()} == {"10."}


def test_a_privileged_pod_changes_its_node_and_not_the_host(sandbox, mounted):
    script = f"""
        echo mine > /host/etc/from-{sandbox.name}; mount -t tmpfs shared /host/mnt
        cat '/host{mounted}/greeting'; echo; touch '/host{mounted}/new'
        awk '/CapBnd/ {{print $2}}' /proc/self/status"""
    container = {
        "securityContext": {"privileged": True},
        "volumeMounts": [
            {"name": "root", "mountPath": "/host", "mountPropagation": "Bidirectional"}
        ],
    }
    volumes = [{"name": "root", "hostPath": {"path": "/"}}]
    command = ["sh", "-c", f"exec 2>&1; {script}"]
    log = output_of(sandbox, "root", "cpu", command, container=container, volumes=volumes)
    greeting, refusal, capabilities = log.splitlines()
    assert greeting == "hello"
    assert "Read-only file system" in refusal
    assert not int(capabilities, 16) & 1 << 16  # CAP_SYS_MODULE
    node = sandbox.node("cpu")
    assert (node.root / f"etc/from-{sandbox.name}").read_text() == "mine\n"
    assert "shared /mnt tmpfs" in node.run(["cat", "/proc/mounts"]).stdout
    assert not Path(f"/etc/from-{sandbox.name}").exists()
    assert sandbox.name not in Path("/proc/self/mountinfo").read_text()


def test_commands_on_a_node_are_the_nodes_own(sandbox):
    assert "util-linux" in sandbox.node("gpu").run(["mount", "--version"]).stdout


def test_exec_passes_on_stdin_and_the_exit_status(sandbox):
    script = "cat; kubectl get nodes -oname; gpuyard --version; exit 7"
    result = cli(sandbox, "exec", "--", "sh", "-c", script, stdin="piped\n")
    assert result.stdout.startswith("piped\nnode/cpu\nnode/gpu\ngpuyard, version")
    assert result.returncode == 7
    assert cli(sandbox, "exec", "--", "no-such-program").returncode == 127


def test_the_image_is_named_for_a_plain_install(sandbox):
    annotations = get(sandbox, "namespace/kube-system")["metadata"]["annotations"]
    assert annotations["gpuyard.io/sandbox-image"] == sandbox.images.gpuyard


def test_a_name_in_use_is_refused_and_its_sandbox_left_running(sandbox):
    result = cli(sandbox, "up", "--no-install", "--binaries", programs_of(sandbox).directory)
    assert (result.returncode, "already running" in result.stderr) == (1, True)
    assert Sandbox.open(sandbox.name).kubectl("get", "--raw", "/readyz").stdout == "ok"


def programs_of(sandbox):
    return Programs((sandbox.kubeconfig.parent / "bin/kubectl").readlink().parents[1])


def test_a_loaded_image_reaches_present_and_later_nodes(sandbox, tmp_path):
    layer = images.busybox_layer(programs_of(sandbox)) | {"/mine": images.File(b"loaded")}
    images.write_archive(tmp_path / "mine.tar", images.Image("example.test/mine:1", [layer]))
    packed = tmp_path / "mine.tar.gz"
    packed.write_bytes(gzip.compress((tmp_path / "mine.tar").read_bytes(), 1))
    assert cli(sandbox, "load", packed).stdout == "Loaded example.test/mine:1\n"

    sandbox.add_node(NodeSpec("later", "none", cdi=False))
    for node in ("gpu", "later"):
        log = output_of(
            sandbox, f"mine-{node}", node, ["cat", "/mine"], image="example.test/mine:1"
        )
        assert log == "loaded"
    root = sandbox.node("later").root
    sandbox.remove_node("later")
    assert sandbox.kubectl("get", "nodes", "-oname").stdout == "node/cpu\nnode/gpu\n"
    assert not root.parent.exists()


def test_a_host_node_gets_the_driver_read_only_and_takes_no_faults(sandbox, tmp_path, monkeypatch):
    library, link = tmp_path / "libcuda.so.580.1", tmp_path / "libcuda.so.1"
    library.write_text("the driver")
    link.symlink_to(library.name)
    monkeypatch.setattr(passthrough, "driver_files", lambda: [str(link), str(library)])
    node = sandbox.add_node(NodeSpec("real", "host"))
    try:
        assert node.run(["cat", str(link)]).stdout == "the driver"
        assert "Read-only" in node.run(["touch", str(library)], check=False).stderr
        assert node.run(["cat", "/proc/devices"]).stdout == Path("/proc/devices").read_text()
        assert node.run(["modprobe", "--help"], check=False).returncode == 127
        assert (node.root / "etc/gpuyard/read-only").exists()
        assert SIMULATED_LABEL not in get(sandbox, "node/real")["metadata"]["labels"]
        assert "real GPUs" in cli(sandbox, "fault", "real", "--gpu", "0", "lost").stderr
    finally:
        sandbox.remove_node("real")


def test_only_nvidias_device_nodes_are_copied(tmp_path):
    for name in ("host/nvidia-caps", "node"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("nvidia0", "nvidia-caps/nvidia-cap1", "sda"):
        os.mknod(tmp_path / "host" / name, stat.S_IFCHR | 0o400, os.makedev(1, 3))
    passthrough.copy_devices(tmp_path / "host", tmp_path / "node")
    copies = [path for path in (tmp_path / "node").rglob("*") if path.is_char_device()]
    assert {path.name for path in copies} == {"nvidia0", "nvidia-cap1"}
    kinds = {(path.stat().st_rdev, stat.S_IMODE(path.stat().st_mode)) for path in copies}
    assert kinds == {(os.makedev(1, 3), 0o400)}


def test_an_archive_that_containerd_refuses_is_not_kept(sandbox, tmp_path):
    manifest = [{"Config": "absent.json", "RepoTags": ["hollow:1"], "Layers": ["absent.tar"]}]
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with tarfile.open(tmp_path / "hollow.tar", "w") as archive:
        archive.add(tmp_path / "manifest.json", "manifest.json")
    before = set(sandbox.images.archives[0].parent.iterdir())
    with pytest.raises(GpuyardError, match=r"hollow\.tar.*absent\.json"):
        sandbox.load(tmp_path / "hollow.tar")
    assert set(sandbox.images.archives[0].parent.iterdir()) == before


def test_faults_need_a_node_and_a_gpu_that_exist(sandbox):
    assert "Its nodes: cpu, gpu." in cli(sandbox, "fault", "nope", "--gpu", "0", "lost").stderr
    assert cli(sandbox, "fault", "gpu", "--gpu", "1", "lost").returncode == 2
    assert cli(sandbox, "fault", "gpu", "--gpu", "0", "xid", "79").returncode == 0
    assert "runs no agent" in cli(sandbox, "restart", "gpu", "agent").stderr


def test_restarting_kubelet_leaves_pods_and_containerd_alone(sandbox, servers):
    node = sandbox.node("gpu")

    def pids():
        return [node.run(["pidof", name]).stdout for name in ("kubelet", "containerd", "httpd")]

    before = pids()
    assert cli(sandbox, "restart", "gpu", "kubelet").returncode == 0
    after = pids()
    assert after[0] != before[0]
    assert after[1:] == before[1:]


def test_a_reboot_ends_processes_and_keeps_the_disk(sandbox, servers):
    node = sandbox.node("gpu")
    node.run(["touch", "/run/volatile", "/var/lib/durable"])
    before = get(sandbox, "node/gpu")["status"]["nodeInfo"]
    assert cli(sandbox, "reboot", "gpu").returncode == 0
    after = get(sandbox, "node/gpu")["status"]["nodeInfo"]
    assert after["bootID"] != before["bootID"]
    assert after["machineID"] == before["machineID"]
    assert node.run(["pidof", "httpd"], check=False).stdout == ""
    assert not (node.root / "run/volatile").exists()
    assert (node.root / "var/lib/durable").exists()
    command = ["wget", "-qO-", f"{servers['cpu']}:8080"]
    assert output_of(sandbox, "after-reboot", "gpu", command) == "on-cpu\n"


async def test_waiting_for_gpus_ends_with_the_agents_reason(sandbox, monkeypatch):
    """Last, since it installs. Async, since callers may have an event loop running."""
    sandbox.node("gpu").machine.remove_driver()
    sandbox.install()
    reason = '-ojsonpath={.status.conditions[?(@.type=="DriverReady")].message}'

    def message():
        return sandbox.kubectl("get", "gpunode/gpu", reason, check=False).stdout

    wait("the agent's verdict", message, str)
    monkeypatch.setattr(waiting, "SECONDS", 0)
    with pytest.raises(GpuyardError, match="the GPUs of node gpu") as raised:
        agents.wait_for_gpus(Api(State.named(sandbox.name)), "gpu", 1)
    assert message() in raised.value.next_step
