"""Pods get GPUs, and keep getting them through restarts of the agent and of kubelet."""

import os
import re
import signal
import threading
import time
from contextlib import contextmanager

import pytest

from gpuyard.api import names
from gpuyard.kube import kinds
from gpuyard.kubelet import checkpoint
from gpuyard.sandbox.cluster import NodeSpec
from gpuyard.sandbox.cluster.node_config import KUBELET_GATE
from tests.cluster.helpers import Cluster, eventually, is_ready, kill, pod
from tests.commands import as_json, findings

UUID = re.compile(r"GPU-[0-9a-f-]{36}")
SLOW_TO_EXIT = """
import time
from gpuyard.agent import __main__, manager
stop = manager.Agent.stop_serving
async def stop_and_freeze(self):
    await stop(self)
    print("frozen", flush=True)
    time.sleep(25)
manager.Agent.stop_serving = stop_and_freeze
__main__.main()
"""


@pytest.fixture(scope="module")
def running(start_sandbox):
    moved = NodeSpec("two", "h100-80gb:2", layout="data-disk")
    nodes = moved, NodeSpec("four", "a30:4"), NodeSpec("cpu", "none")
    with start_sandbox(*nodes) as sandbox, Cluster(sandbox) as cluster:
        yield cluster


@pytest.fixture
def cluster(running):
    running.wait_allocatable("two", 2)
    running.wait_allocatable("four", 4)
    yield running
    running.clear()


def gpus_of(cluster, name):
    return UUID.findall(cluster.shell(name, "nvidia-smi -L"))


def uuids(cluster, node):
    return [gpu["uuid"] for gpu in cluster.report(node)["gpus"]]


def test_two_pods_get_different_gpus_and_a_third_waits_its_turn(cluster):
    first, second = cluster.start(pod("two")), cluster.start(pod("two"))
    freed = gpus_of(cluster, first)
    assert sorted(freed + gpus_of(cluster, second)) == sorted(uuids(cluster, "two"))

    third = cluster.create(pod("two"))
    assert "Insufficient nvidia.com/gpu" in cluster.wait_unschedulable(third)
    cluster.delete(first)
    cluster.wait_phase(third, "Running")
    assert gpus_of(cluster, third) == freed


def test_a_pod_with_two_gpus_gets_a_pair_joined_by_nvlink_and_kubelet_knows_numa(cluster):
    alone = gpus_of(cluster, cluster.start(pod("four")))
    pair = gpus_of(cluster, cluster.start(pod("four", gpus=2)))
    all_four = uuids(cluster, "four")
    assert alone == all_four[:1]
    assert sorted(pair) == sorted(all_four[2:])
    directory = cluster.sandbox.node("four").root / "var/lib/kubelet/device-plugins"
    assert sorted(list(entry.by_numa_node) for entry in checkpoint.read(directory)) == [
        ["0"],
        ["1"],
    ]


def test_the_node_is_labelled_and_its_report_says_that_no_cuda_ran(cluster):
    cluster.wait_reason("two", "Validated", "Simulated")
    labels = eventually(lambda: (got := cluster.labels("two")).get("nvidia.com/gpu.count") and got)
    assert labels.items() >= {
        ("gpuyard.io/simulated", "true"),
        ("nvidia.com/gpu.present", "true"),
        ("nvidia.com/gpu.product", "NVIDIA-H100-80GB-HBM3"),
        ("nvidia.com/gpu.count", "2"),
        ("feature.node.kubernetes.io/pci-10de.present", "true"),
        ("feature.node.kubernetes.io/pci-0302_10de.present", "true"),
        ("feature.node.kubernetes.io/kernel-version.major", os.uname().release.split(".")[0]),
    }


def test_the_agent_takes_itself_off_a_node_with_no_card(cluster):
    boot = cluster.node("cpu")["status"]["nodeInfo"]["bootID"]
    eventually(lambda: cluster.labels("cpu").get("gpuyard.io/no-gpu") == boot)
    eventually(lambda: cluster.agent("cpu") is None)
    assert not cluster.get(kinds.GPU_NODE, "cpu")
    assert not [key for key in cluster.labels("cpu") if key.startswith("nvidia.com/")]


def test_a_killed_agent_leaves_running_pods_alone_and_new_ones_work(cluster):
    machine = cluster.sandbox.node("two").machine
    old = cluster.start(pod("two"))
    before, held = cluster.container(old), gpus_of(cluster, old)
    contexts = [machine.contexts_created(gpu) for gpu in (0, 1)]

    (agent,) = cluster.processes("two", "gpuyard.agent")
    os.kill(agent, signal.SIGKILL)
    eventually(lambda: cluster.agent("two")["status"]["containerStatuses"][0]["restartCount"])
    eventually(lambda: is_ready(cluster.agent("two")))

    new = cluster.start(pod("two"))
    assert gpus_of(cluster, new) not in ([], held)
    assert (cluster.container(old), gpus_of(cluster, old)) == (before, held)
    assert [machine.contexts_created(gpu) for gpu in (0, 1)] == contexts


def test_a_killed_nvml_process_is_replaced_and_withdraws_nothing(cluster):
    before = cluster.condition("two", "Ready")
    (worker,) = cluster.processes("two", "gpuyard.host.nvml.worker")
    os.kill(worker, signal.SIGKILL)
    eventually(lambda: set(cluster.processes("two", "gpuyard.host.nvml.worker")) - {worker})
    cluster.start(pod("two", gpus=2))
    assert cluster.condition("two", "Ready") == before


def test_a_kubelet_restart_leaves_running_pods_alone_and_new_ones_work(cluster):
    old = cluster.start(pod("two"))
    before, held = cluster.container(old), gpus_of(cluster, old)
    agent = cluster.processes("two", "gpuyard.agent")

    cluster.sandbox.node("two").restart("kubelet")

    new = cluster.start(pod("two"))
    assert gpus_of(cluster, new) not in ([], held)
    assert (cluster.container(old), gpus_of(cluster, old)) == (before, held)
    assert cluster.processes("two", "gpuyard.agent") == agent


def test_kubelet_is_found_under_its_own_root_directory(cluster):
    root = cluster.sandbox.node("two").root
    assert (root / "mnt/data-disk/kubelet/pod-resources/kubelet.sock").exists()
    assert not (root / "var/lib/kubelet/pod-resources").exists()
    name = cluster.start(pod("two"))
    (held,) = gpus_of(cluster, name)
    eventually(lambda: cluster.report("two").get("holders") == {held: [f"default/{name}"]})


@contextmanager
def kubelet_killed(cluster, name):
    """Kubelet starts again when the block ends."""
    node = cluster.sandbox.node(name)
    gate = node.root / KUBELET_GATE.lstrip("/")
    gate.unlink()
    try:
        node.run(["kill", "-9", (node.root / "var/log/kubelet.pid").read_text()])
        yield
    finally:
        gate.touch()


@pytest.mark.parametrize("ends", ["before", "meanwhile"])
def test_a_killed_kubelet_does_not_keep_the_gpus_of_ended_pods_from_the_next(cluster, ends):
    old = cluster.start(pod("four", gpus=4))
    if ends == "before":
        cluster.clear()
    with kubelet_killed(cluster, "four"):
        cluster.wait_allocatable("four", 0)
        if ends == "meanwhile":
            cluster.sandbox.kubectl("delete", "pod", old, "--force")
            eventually(lambda: cluster.node("four")["spec"].get("taints"))
        new = cluster.create(pod("four", gpus=4))
    cluster.wait_phase(new, "Running")
    assert "taints" not in cluster.node("four")["spec"]


def test_kubelets_checkpoint_drops_a_pod_that_has_ended_and_no_other(cluster):
    staying = cluster.pod(cluster.start(pod("four")))["metadata"]["uid"]
    cluster.run(pod("four", "true"))
    directory = cluster.sandbox.node("four").root / "var/lib/kubelet/device-plugins"
    eventually(lambda: [entry.pod_uid for entry in checkpoint.read(directory)] == [staying])


def test_doctor_warns_of_a_gpu_in_an_init_container_and_names_the_pod_that_kubelet_fails(cluster):
    init = pod("four", "true", name="init")["spec"]["containers"]
    at_risk = cluster.start(pod("four", spec={"initContainers": init}))
    plain = cluster.start(pod("four"))
    before = cluster.container(plain)

    def doctor():
        return findings(as_json("doctor", sandbox=cluster.sandbox)[1])

    assert doctor()["GpuInInitContainer"]["where"] == [f"default/{at_risk}"]

    # An agent that is too slow to register before kubelet admits its pods again.
    agent = cluster.processes("four", "gpuyard.agent")
    kill(agent, signal.SIGSTOP)
    try:
        cluster.sandbox.node("four").restart("kubelet")
        assert cluster.wait_phase(at_risk, "Failed")["reason"] == "UnexpectedAdmissionError"
    finally:
        kill(agent, signal.SIGCONT)
    cluster.wait_allocatable("four", 4)
    assert cluster.container(plain) == before
    assert doctor()["NoHealthyDevices"]["where"] == [f"default/{at_risk}"]


def test_a_planned_restart_fails_none_of_the_pods_that_arrive_during_it(cluster):
    agent = cluster.agent("four")["metadata"]["uid"]
    restart = threading.Thread(target=cluster.sandbox.node("four").restart, args=("agent",))
    pods = []

    def unfinished():
        phases = {name: cluster.pod(name)["status"]["phase"] for name in pods}
        assert "Failed" not in phases.values()
        return [name for name, phase in phases.items() if phase != "Succeeded"]

    restart.start()
    while restart.is_alive():
        # A pod every half second, so that a GPU is free for some of them at each stage.
        if len(unfinished()) < 8:
            pods.append(cluster.create(pod("four", "nvidia-smi -L")))
        restart.join(0.5)

    for name in pods:
        cluster.wait_phase(name, "Succeeded")
    assert cluster.agent("four")["metadata"]["uid"] != agent
    assert any(cluster.events(name, "FailedScheduling") for name in pods)
    assert "taints" not in cluster.node("four")["spec"]


@pytest.fixture
def slow_to_exit(start_sandbox):
    """A cluster of its own, because its agents stay changed."""
    with start_sandbox(NodeSpec("two", "l4:2")) as sandbox, Cluster(sandbox) as cluster:
        cluster.run_agents_as(SLOW_TO_EXIT, "two")
        yield cluster


def test_kubelet_does_not_advertise_the_gpus_of_an_agent_that_is_slow_to_exit(slow_to_exit):
    cluster = slow_to_exit
    cluster.wait_allocatable("two", 2)
    agent = cluster.agent("two")["metadata"]["name"]
    cluster.api("delete", kinds.POD, agent, namespace=names.NAMESPACE)
    eventually(
        lambda: "frozen" in cluster.sandbox.kubectl("-n", names.NAMESPACE, "logs", agent).stdout
    )

    assert "taints" not in cluster.node("two")["spec"]
    past_kubelets_tick = time.monotonic() + 11
    while time.monotonic() < past_kubelets_tick:
        assert cluster.allocatable("two") == 0
        time.sleep(0.5)
