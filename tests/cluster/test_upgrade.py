"""Upgrades under Helm, from the last release, on nodes that run GPU pods."""

import subprocess

import pytest

from gpuyard.api import names
from gpuyard.kube import kinds
from gpuyard.model.quantity import amounts
from gpuyard.sandbox import programs
from gpuyard.sandbox.cluster import NodeSpec
from gpuyard.sandbox.images import BUSYBOX, python
from gpuyard.sandbox.simulator.driver import Driver
from tests.cluster import released
from tests.cluster.helpers import GPU, Cluster, eventually, is_ready, pod

SERVING = ("a", "b", "c")
CHART = released.REPOSITORY / "charts/gpuyard"
CRASH_ON_TAKING_OVER = b"\nAgent.run = lambda self: 1 / 0\n"


@pytest.fixture
def cluster(start_sandbox):
    nodes = [NodeSpec(name, "l4:2") for name in SERVING]
    nodes.append(NodeSpec("unready", "l4:1", driver=Driver(module_version="570.211.01")))
    with start_sandbox(*nodes, install=False) as sandbox, Cluster(sandbox) as cluster:
        yield cluster


def helm(cluster, *arguments):
    command = [programs.tool("helm"), "--namespace=kube-system", *arguments]
    done = subprocess.run(command, env=cluster.sandbox.environment(), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def upgrade(cluster, image, chart=CHART):
    helm(cluster, "upgrade", "--install", "gpuyard", chart, f"--set=image={image}")


def pods_of(cluster, component, image=None):
    found = cluster.api("list", kinds.POD, dict, labels=f"app.kubernetes.io/name={component}")
    return [each for each in found if image in (None, each["spec"]["containers"][0]["image"])]


def container(pod):
    return next(iter(pod["status"].get("containerStatuses", ())), {})


def serving_containers(cluster):
    """Of the serving nodes' agents and the controller, if all of those are ready."""
    own = [*map(cluster.agent, SERVING), *filter(is_ready, pods_of(cluster, names.CONTROLLER))]
    ready = len(own) == 4 and all(each and is_ready(each) for each in own)
    return ready and [container(each)["containerID"] for each in own]


def wait_failing(cluster, component, image, count):
    def failing(pod):
        reason = container(pod).get("state", {}).get("waiting", {}).get("reason", "")
        return container(pod).get("restartCount") or "ImagePull" in reason

    eventually(
        lambda: sum(map(bool, map(failing, pods_of(cluster, component, image)))) >= count, 120
    )


def wait_rolled_out(cluster, image):
    def done():
        own = pods_of(cluster, names.AGENT) + pods_of(cluster, names.CONTROLLER)
        return [each["spec"]["containers"][0]["image"] for each in own] == [image] * 5

    eventually(lambda: done() and serving_containers(cluster), 180)
    cluster.wait_reason("unready", "Ready", "DriverMismatch")
    assert not is_ready(cluster.agent("unready"))


def assert_serving(cluster, nodes=SERVING):
    for name in [cluster.create(pod(node, "nvidia-smi -L")) for node in nodes]:
        cluster.wait_phase(name, "Succeeded")


def filling(cluster, node):
    """A GPU pod that requests all the CPU that the node has left."""
    left = amounts(cluster.node(node)["status"]["allocatable"])["cpu"]
    for each in cluster.api("list", kinds.POD, dict, fields=f"spec.nodeName={node}"):
        left -= amounts(each["spec"]["containers"][0]["resources"].get("requests", {})).get(
            "cpu", 0
        )
    return pod(node, gpus=0, resources={"limits": {GPU: "1"}, "requests": {"cpu": f"{left}m"}})


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_no_image_takes_the_cluster_down_and_running_pods_never_notice(cluster, tmp_path):
    sandbox = cluster.sandbox
    old_image = released.load_image(sandbox, released.package_files(released.unpack(tmp_path)))
    upgrade(cluster, old_image, tmp_path / "charts/gpuyard")
    wait_rolled_out(cluster, old_image)
    # A new agent that asked for room on a full node would preempt the GPU pod there.
    running = [cluster.start(filling(cluster, node)) for node in SERVING]
    workloads, before = list(map(cluster.container, running)), serving_containers(cluster)

    for image in ("gpuyard.local/gpuyard:typo", BUSYBOX):
        upgrade(cluster, image)
        wait_failing(cluster, names.AGENT, image, 3)
        wait_failing(cluster, names.CONTROLLER, image, 1)
        assert_serving(cluster)
        assert serving_containers(cluster) == before

    upgrade(cluster, sandbox.images.gpuyard)
    wait_rolled_out(cluster, sandbox.images.gpuyard)
    assert_serving(cluster)

    # This image passes the self-test, so the first batch of two nodes is lost, and no more.
    files = python.package_files()
    files[f"{python.PACKAGE}/agent/manager.py"] += CRASH_ON_TAKING_OVER
    crashing = released.load_image(sandbox, files)
    upgrade(cluster, crashing)
    wait_failing(cluster, names.AGENT, crashing, 3)

    def held_back():
        for each in pods_of(cluster, names.AGENT, crashing):
            log = "-n", names.NAMESPACE, "logs", each["metadata"]["name"]
            if "crashes on" in sandbox.kubectl(*log, check=False).stdout and not is_ready(each):
                return each["spec"]["nodeName"]
        return None

    spared = eventually(held_back)
    assert_serving(cluster, [spared])
    assert cluster.agent(spared)["spec"]["containers"][0]["image"] == sandbox.images.gpuyard
    assert list(map(cluster.container, running)) == workloads

    # The released agent does ask for room, so these pods leave it some.
    cluster.clear()
    running = [cluster.start(pod(spared))]
    workloads = list(map(cluster.container, running))
    helm(cluster, "rollback", "gpuyard", "1")
    wait_rolled_out(cluster, old_image)
    assert_serving(cluster)
    assert list(map(cluster.container, running)) == workloads
