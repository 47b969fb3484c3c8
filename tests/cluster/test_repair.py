"""Repair from end to end, with real kubelets, agents and the controller, on simulated GPUs.

The case tables are in tests/unit/controller/health and tests/unit/controller/autoscaler.
"""

import pytest

from gpuyard.api.disruption import HOLDS_ANNOTATION, REPAIR_TAINT
from gpuyard.api.repair import GPU_HEALTHY
from gpuyard.kube import kinds
from gpuyard.sandbox.cluster import NodeSpec
from tests.cluster.deployments import deploy, pods_by_gpu, wait_replaced
from tests.cluster.helpers import Cluster, eventually


@pytest.fixture(scope="module")
def running(start_sandbox):
    nodes = NodeSpec("one", "l4:1"), NodeSpec("eight", "h100-80gb:8")
    with start_sandbox(*nodes) as sandbox, Cluster(sandbox) as cluster:
        yield cluster


@pytest.fixture
def cluster(running):
    yield running
    running.sandbox.kubectl("delete", "deployments,gpupolicies", "--all")
    running.clear()


def gpu_healthy(cluster, node):
    conditions = cluster.node(node)["status"]["conditions"]
    return next((each["status"] for each in conditions if each["type"] == GPU_HEALTHY), None)


def test_by_default_a_deployment_runs_again_on_its_only_gpu_after_an_xid(cluster):
    machine = cluster.sandbox.node("one").machine
    ((uuid, victim),) = deploy(cluster, "one", 1).items()
    resets = machine.resets(0)
    assert gpu_healthy(cluster, "one") == "True"

    machine.fault(0, "xid", 48)

    eventually(lambda: gpu_healthy(cluster, "one") == "False")
    replacement = wait_replaced(cluster, "one", uuid, victim)
    assert uuid in cluster.shell(replacement, "nvidia-smi -L")
    assert machine.resets(0) == resets + 1
    assert cluster.events(victim, "Evicted")
    eventually(lambda: gpu_healthy(cluster, "one") == "True")
    eventually(lambda: cluster.events("one", "GpuRepaired"))


def test_the_pods_on_a_nodes_seven_other_gpus_never_notice(cluster):
    machine = cluster.sandbox.node("eight").machine
    others = deploy(cluster, "eight", 8)
    victim = others.pop(machine.uuids[3])
    containers = {name: cluster.container(name) for name in others.values()}

    machine.fault(3, "xid", 48)

    replacement = wait_replaced(cluster, "eight", machine.uuids[3], victim)
    assert pods_by_gpu(cluster, "eight") == others | {machine.uuids[3]: replacement}
    assert {name: cluster.container(name) for name in others.values()} == containers
    assert [machine.resets(gpu) for gpu in range(8)] == [0, 0, 0, 1, 0, 0, 0, 0]
    warnings = cluster.api("list", kinds.EVENT, dict, fields="type=Warning")
    ours = [each for each in warnings if each["source"].get("component", "").startswith("gpuyard")]
    assert not {each["involvedObject"]["name"] for each in ours} & set(containers)


@pytest.mark.slow
def test_where_a_reset_is_refused_the_node_is_drained_and_rebooted_once(cluster):
    node = cluster.sandbox.node("one")
    program, rebooted = node.root / "sbin/reboot", node.root / "run/asked-to-reboot"
    program.unlink(missing_ok=True)
    program.write_text("#!/bin/sh\n: > /run/asked-to-reboot\n")
    program.chmod(0o755)
    node.machine.set_resettable(False)
    cluster.set_policy(repair={"upTo": "reboot"})
    ((uuid, victim),) = deploy(cluster, "one", 1).items()

    node.machine.fault(0, "xid", 48)

    eventually(rebooted.exists, 120, explain=lambda: cluster.get(kinds.GPU_NODE, "one"))
    assert REPAIR_TAINT in {each["key"] for each in cluster.node("one")["spec"]["taints"]}
    rebooted.unlink()
    node.reboot()

    wait_replaced(cluster, "one", uuid, victim, 180)
    node.machine.set_resettable(True)
    assert HOLDS_ANNOTATION not in cluster.node("one")["metadata"]["annotations"]
    assert "approvedReboot" not in cluster.get(kinds.GPU_NODE, "one")["spec"]
    assert not rebooted.exists()
