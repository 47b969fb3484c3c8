"""One cluster's life from before `install` to after `uninstall`. The tests follow each other."""

import json

import pytest
from click.testing import CliRunner

from gpuyard.api import names
from gpuyard.cli.main import main
from gpuyard.install import node_cleanup
from gpuyard.kube import kinds
from gpuyard.sandbox.cluster import NodeSpec
from tests.cluster.helpers import GPU, Cluster, eventually, pod
from tests.cluster.test_install import install, thing

THEIRS = {"nvidia.com/gpu.present": "true", "nvidia.com/mig.config": "all-disabled"}
CLUSTER_WIDE = (
    "crds,clusterroles,clusterrolebindings,priorityclasses,runtimeclasses,"
    "validatingadmissionpolicies,validatingadmissionpolicybindings"
)
# What kubelet, containerd and the simulated driver write.
BUSY = """/var/log /var/lib/kubelet/pods /var/lib/kubelet/*_state /var/lib/kubelet/*_checkpoint
/var/lib/containerd /var/lib/cni /run/containerd /run/netns /run/cni /run/mount
/proc /sys /dev /.simulator"""


@pytest.fixture(scope="module")
def cluster(start_sandbox):
    nodes = NodeSpec("gpu", "t4:2", labels=THEIRS), NodeSpec("cpu", "none")
    with (
        start_sandbox(*nodes, install=False, limit_critical_pods=True) as sandbox,
        Cluster(sandbox) as cluster,
    ):
        yield cluster


@pytest.fixture(scope="module")
def before(cluster):
    """The cluster as it was, once gpuyard has been installed on it."""
    found = eventually(lambda: settled(cluster)) | {"runtime": runtime(cluster)}
    result = install(cluster.sandbox)
    assert result.exit_code == 0, result.output
    eventually(lambda: names.NO_GPU_LABEL in cluster.labels("cpu"))
    return found


@pytest.fixture(scope="module")
def running(cluster, before):
    return cluster.start(pod("gpu"))


def uninstall(cluster, *args):
    kubeconfig = f"--kubeconfig={cluster.sandbox.kubeconfig}"
    return CliRunner().invoke(main, ["uninstall", kubeconfig, *args])


def state(cluster):
    found = {"objects": cluster.sandbox.kubectl("get", CLUSTER_WIDE, "-oname").stdout.split()}
    skipped = [word for path in BUSY.split() for word in ("-path", path, "-prune", "-o")]
    for name in ("gpu", "cpu"):
        node = cluster.node(name)
        files = cluster.sandbox.node(name).run(["find", "/", *skipped, "!", "-type", "d", "-print"])
        parts = {
            **{key: node["metadata"][key] for key in ("labels", "annotations")},
            "spec": node["spec"],
            "conditions": [each["type"] for each in node["status"]["conditions"]],
            "allocatable": {k: n for k, n in node["status"]["allocatable"].items() if n != "0"},
            "files": set(files.stdout.split()),
        }
        found |= {f"{part} of {name}": value for part, value in parts.items()}
    return found


def settled(cluster):
    """Kubernetes can taint a new node as not ready a moment after it became ready."""
    found = state(cluster)
    assert not any("taints" in found[f"spec of {name}"] for name in ("gpu", "cpu"))
    return found


def runtime(cluster):
    script = "pidof containerd; find /etc/containerd -type f -exec sha256sum {} +"
    return cluster.sandbox.node("gpu").run(["sh", "-c", script]).stdout


def test_f35_a_gpu_pod_runs_with_containerd_neither_configured_nor_restarted(
    cluster, before, running
):
    assert "/dev/nvidiactl" in cluster.shell(running, "ls /dev/nvidia*")
    assert runtime(cluster) == before["runtime"]


def test_shows_what_would_go_and_asks(cluster, running):
    for args, status in (([], 2), (["--dry-run"], 0)):
        result = uninstall(cluster, *args)
        assert result.exit_code == status
        assert f"DaemonSet {names.AGENT}" in result.stdout
        assert f"keep running: default/{running}." in result.stdout
    assert cluster.allocatable("gpu") == 2


def test_refuses_while_a_pod_depends_on_our_driver(cluster, running):
    driver = pod("gpu", gpus=0)
    labels = {"app.kubernetes.io/name": "gpuyard-driver"}
    driver["metadata"] |= {"namespace": names.NAMESPACE, "labels": labels}
    driver["spec"]["nodeName"] = "gpu"
    cluster.create(driver)
    result = uninstall(cluster, "--yes")
    assert result.exit_code == 1
    assert f"would lose it: default/{running}." in result.stderr
    assert cluster.allocatable("gpu") == 2


def test_leaves_the_nodes_as_they_were_and_gpu_pods_running(cluster, before, running):
    cluster.create(thing(kinds.NODE, "down", metadata={"labels": {"kubernetes.io/os": "linux"}}))
    labels = {"nvidia.com/gpu.count": "1"}
    as_agent = "apply", "--server-side", f"--field-manager={names.AGENT}", "-f-"
    cluster.sandbox.kubectl(
        *as_agent, stdin=json.dumps(thing(kinds.NODE, "down", metadata={"labels": labels}))
    )
    secret = thing(kinds.SECRET, "registry", metadata={"namespace": names.NAMESPACE})
    cluster.create(secret)
    cluster.sandbox.kubectl("-n", names.NAMESPACE, "create", "quota", "own", "--hard=secrets=9")
    container = cluster.container(running)

    # The pool's status has no size, so only the Node shows that it has a machine.
    spec = {"provider": "sandbox", "instanceType": "t4:1", "max": 1, "scaler": "cluster-autoscaler"}
    cluster.create(thing(kinds.GPU_POOL, "kept", spec=spec))
    cluster.sandbox.kubectl("label", "node", "down", f"{names.POOL_LABEL}=kept")
    assert "kept (1)" in uninstall(cluster, "--yes", "--force").stderr

    result = uninstall(cluster, "--yes", "--force", "--keep-machines")
    assert result.exit_code == 0, result.output
    assert "Files stay on down." in result.stdout
    assert "stays, for it holds Secret registry, ResourceQuota own." in result.stdout
    assert "listing GPU resources on gpu," in result.stdout
    assert not labels.keys() & cluster.labels("down").keys()

    def restored():
        for key, value in state(cluster).items():
            assert value == before[key], key
        return True

    eventually(restored, 20)
    assert runtime(cluster) == before["runtime"]
    assert cluster.container(running) == container
    assert uninstall(cluster, "--yes").stdout == "gpuyard is not installed here.\n"


def test_forgets_only_resources_that_nothing_offers(control_plane, monkeypatch):
    monkeypatch.setattr(node_cleanup, "_REPORT_SECONDS", 0.3)
    kept = {"nvidia.com/mig-1g.10gb": "7", "nvidia.com/hostdev": "0"}
    status = {"capacity": kept | {GPU: "0"}, "conditions": [{"type": "Ready", "status": "True"}]}
    with Cluster(control_plane) as cluster:
        cluster.create(thing(kinds.NODE, "forgotten", status=status))
        result = uninstall(cluster, "--yes", "--forget-resources")
        found = cluster.node("forgotten")["status"]
        cluster.api("delete", kinds.NODE, "forgotten")
    assert result.exit_code == 0, result.output
    assert found["capacity"] == found["allocatable"] == kept


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_real_kubelet_forgets_the_resource_for_good(cluster, before):
    result = uninstall(cluster, "--yes", "--force", "--forget-resources")
    assert result.stdout.endswith("gpuyard is removed.\n"), result.output
    cluster.sandbox.node("gpu").restart("kubelet")
    status = cluster.node("gpu")["status"]
    assert GPU not in status["capacity"] | status["allocatable"]
