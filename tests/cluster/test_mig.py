"""Layouts and sharing on real kubelets. Every change to MIG here is simulated.

The other cases are in tests/unit/agent/test_mig.py.
"""

import pytest

from gpuyard.kube import kinds
from gpuyard.sandbox.cluster import NodeSpec
from tests.cluster.helpers import GPU, Cluster, eventually, pod

SMALL, MEDIUM, LARGE = (f"nvidia.com/mig-{name}" for name in ("1g.10gb", "2g.20gb", "3g.40gb"))


@pytest.fixture(scope="module")
def running(start_sandbox):
    nodes = NodeSpec("a100", "a100-40gb:1"), NodeSpec("h100", "h100-80gb:2")
    with start_sandbox(*nodes, install=False) as sandbox, Cluster(sandbox) as cluster:
        sandbox.install(injection="cdi")
        yield cluster


@pytest.fixture
def cluster(running):
    yield running
    running.clear()
    running.api("delete", kinds.GPU_POLICY, "test")


def test_one_label_partitions_a_card_and_a_reboot_restores_it_with_no_help(cluster):
    resource = "nvidia.com/mig-1g.5gb"
    cluster.set_layout("a100", "all-1g.5gb")
    assert (cluster.allocatable("a100", resource), cluster.allocatable("a100")) == (7, 0)
    nodes = cluster.run(pod("a100", "find /dev -name 'nvidia*' -type c", resource=resource)).split()
    assert len([each for each in nodes if "nvidia-caps/" in each]) == 2
    assert "/dev/nvidia0" in nodes
    assert len(nodes) == 6

    node = cluster.sandbox.node("a100")
    contexts = node.machine.contexts_created(0)
    node.reboot()

    eventually(lambda: node.machine.contexts_created(0) == contexts + 7)
    cluster.wait_allocatable("a100", 7, resource)
    cluster.run(pod("a100", "true", resource=resource))
    assert cluster.labels("a100")["nvidia.com/gpu.product"] == "NVIDIA-A100-SXM4-40GB"


def test_a_change_goes_around_a_running_pod_waits_for_it_and_finishes_by_itself(cluster):
    cluster.set_layout("h100", "all-balanced")
    stays, blocks = (
        cluster.start(pod("h100", resource=SMALL)),
        cluster.start(pod("h100", resource=LARGE)),
    )
    before = [cluster.container(name) for name in (stays, blocks)]
    kept = cluster.report("h100")["holders"]

    cluster.set_layout("h100", "all-1g.10gb", until="pending")

    cluster.wait_allocatable("h100", 11, SMALL)
    assert f"pod default/{blocks}" in eventually(lambda: cluster.layout("h100")["message"])
    eventually(lambda: cluster.events(blocks, "LayoutWaiting"))
    assert [cluster.allocatable("h100", each) for each in (MEDIUM, LARGE)] == [0, 0]
    late = cluster.create(pod("h100", resource=LARGE))
    cluster.run(pod("h100", "true", resource=SMALL))
    assert [cluster.container(name) for name in (stays, blocks)] == before
    eventually(lambda: cluster.report("h100")["holders"] == kept)

    cluster.delete(blocks)

    cluster.wait_allocatable("h100", 14, SMALL)
    assert cluster.container(stays) == before[0]
    assert cluster.pod(late)["status"]["phase"] == "Pending"
    assert not cluster.placeholders()


def test_sharing_applies_live_spares_an_exclusive_pod_and_gives_distinct_cards(cluster):
    selector = {"kubernetes.io/hostname": "h100"}
    cluster.set_layout("h100", "all-disabled")
    alone = cluster.start(pod("h100"))
    cluster.set_policy(nodeSelector=selector, sharing=[{"resource": GPU, "replicas": 3}])
    eventually(lambda: alone in cluster.condition("h100", "Ready").get("message", ""))
    cluster.wait_allocatable("h100", 3)
    # A kubelet that has just started lists no pods, which must not read as "the GPU is free".
    cluster.sandbox.node("h100").restart("kubelet")
    cluster.run(pod("h100", "true"))
    assert cluster.allocatable("h100") == 3

    cluster.delete(alone)
    cluster.wait_allocatable("h100", 6)
    assert cluster.run(pod("h100", "nvidia-smi -L", gpus=2)).count("GPU-") == 2


@pytest.mark.slow
def test_a_slow_change_withdraws_its_gpu_and_hides_no_xid_of_another(cluster):
    machine = cluster.sandbox.node("h100").machine
    cluster.set_layout("h100", "all-disabled")
    cluster.wait_allocatable("h100", 2)
    layout = [
        {"devices": [0], "mig-enabled": True, "mig-devices": {"3g.40gb": 2}},
        {"devices": [1], "mig-enabled": False},
    ]
    selector = {"kubernetes.io/hostname": "h100"}
    cluster.set_policy(nodeSelector=selector, mig={"layouts": {"first": layout}})
    machine.delay_call("nvmlDeviceCreateGpuInstanceWithPlacement", 25, times=1)
    cluster.set_layout("h100", "first", until="pending")

    def reasons():
        return [gpu.get("reason") for gpu in cluster.report("h100")["gpus"]]

    eventually(lambda: reasons()[0] == "SlowMigChange")
    machine.fault(1, "xid", 48)
    eventually(lambda: reasons() == ["SlowMigChange", "Xid48"])
    cluster.wait_allocatable("h100", 2, LARGE)
    machine.fault(1, "clear")
