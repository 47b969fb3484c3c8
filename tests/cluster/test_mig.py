"""Layouts and sharing on real kubelets. Every change to MIG here is simulated."""

import json
import os
import signal

import pytest

from gpuyard.api import names
from gpuyard.kube import kinds
from gpuyard.sandbox.cluster import NodeSpec
from tests.cluster.helpers import GPU, Cluster, eventually, pod
from tests.commands import as_json, findings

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


def instances(cluster, node):
    return [gpu.get("instances", []) for gpu in cluster.report(node)["gpus"]]


def test_one_label_cuts_a_card_and_a_reboot_restores_it_with_no_help(cluster):
    resource = "nvidia.com/mig-1g.5gb"
    cluster.wait_allocatable("a100", 1)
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


def test_a_reboot_restores_the_last_slices_when_no_layout_is_named_any_more(cluster):
    node, resource = cluster.sandbox.node("a100"), "nvidia.com/mig-3g.20gb"
    cluster.set_layout("a100", "all-3g.20gb")
    cluster.set_layout("a100", None)
    contexts = node.machine.contexts_created(0)
    node.reboot()
    eventually(lambda: node.machine.contexts_created(0) == contexts + 2)
    cluster.run(pod("a100", "true", resource=resource, gpus=2))
    assert not cluster.layout("a100")


def test_a_mode_that_stays_pending_is_no_success_and_reboots_only_if_allowed(cluster):
    node = cluster.sandbox.node("a100")
    cluster.set_layout("a100", "all-disabled")
    program, asked = node.root / "sbin/reboot", node.root / "run/asked-to-reboot"
    program.unlink(missing_ok=True)
    program.write_text("#!/bin/sh\n: > /run/asked-to-reboot\n")
    program.chmod(0o755)
    node.machine.set_resettable(False)

    cluster.set_layout("a100", "all-7g.40gb", until="pending")
    eventually(lambda: "Reboot the node" in cluster.layout("a100").get("message", ""))
    assert not asked.exists()

    def doctor():
        return findings(as_json("doctor", sandbox=cluster.sandbox)[1])

    eventually(lambda: doctor().get("LayoutPending", {}).get("problem"))

    cluster.set_policy(nodeSelector={"kubernetes.io/hostname": "a100"}, mig={"reboot": True})
    eventually(asked.exists)
    assert cluster.layout("a100")["state"] == "rebooting"
    node.reboot()
    cluster.wait_allocatable("a100", 1, "nvidia.com/mig-7g.40gb")


def test_an_unknown_layout_is_refused_with_the_nearest_and_changes_nothing(cluster):
    cluster.set_layout("h100", "all-balanced")
    before = instances(cluster, "h100")
    assert "all-1g.10gb" in cluster.set_layout("h100", "all-1g.5gb", until="failed")["message"]
    assert instances(cluster, "h100") == before
    cluster.start(pod("h100", resource=LARGE))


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


def test_nothing_is_withdrawn_for_a_change_that_cannot_begin(cluster):
    marker = cluster.sandbox.node("h100").root / "etc/gpuyard/read-only"
    cluster.set_layout("h100", "all-3g.40gb")
    marker.parent.mkdir(exist_ok=True)
    marker.touch()
    try:
        assert "read-only" in cluster.set_layout("h100", "all-disabled", until="failed")["message"]
        cluster.run(pod("h100", "true", gpus=4, resource=LARGE))
    finally:
        marker.unlink()


def test_a_process_in_the_way_is_named_and_a_failing_call_is_retried(cluster):
    machine = cluster.sandbox.node("h100").machine
    cluster.set_layout("h100", "all-3g.40gb")
    busy = instances(cluster, "h100")[0][0]["slices"][0]["uuid"]
    machine.set_processes(0, [4242], device=busy)
    cluster.set_layout("h100", "all-2g.20gb", until="pending")
    eventually(lambda: "process 4242" in cluster.layout("h100").get("message", ""))

    machine.fail_call("nvmlGpuInstanceCreateComputeInstance", 999, times=2)
    machine.set_processes(0, [], device=busy)

    cluster.wait_allocatable("h100", 6, MEDIUM)
    eventually(lambda: cluster.events("h100", "LayoutFailed"))
    spec = json.loads((cluster.sandbox.node("h100").root / "run/cdi/gpuyard.json").read_text())
    made = {s["uuid"] for gpu in instances(cluster, "h100") for i in gpu for s in i["slices"]}
    assert made <= {device["name"] for device in spec["devices"]}


def test_slices_made_by_hand_are_adopted_with_no_layout_and_undone_under_one(cluster):
    node = cluster.sandbox.node("h100")
    cluster.set_layout("h100", "all-3g.40gb")
    cluster.set_layout("h100", None)
    by_hand = node.machine.partition(1, ["1g.10gb@5", "1c.2g.20gb"])
    node.restart("agent")
    cluster.wait_allocatable("h100", 1, "nvidia.com/mig-1c.2g.20gb")
    found = {each["uuid"] for i in instances(cluster, "h100")[1] for each in i["slices"]}
    assert found == set(by_hand)

    cluster.set_layout("h100", "all-3g.40gb")
    assert [cluster.allocatable("h100", each) for each in (SMALL, LARGE)] == [0, 4]


def test_an_agent_killed_in_the_middle_of_a_change_leaves_it_to_the_next(cluster):
    machine = cluster.sandbox.node("h100").machine
    cluster.set_layout("h100", "all-7g.80gb")
    machine.delay_call("nvmlGpuInstanceCreateComputeInstance", 60, times=1)
    cluster.set_layout("h100", "all-balanced", until="pending")
    gpus = cluster.sandbox.node("h100").root / ".simulator/proc/driver/nvidia/capabilities"
    eventually(lambda: [i for i in gpus.glob("gpu*/mig/gi*") if not list(i.glob("ci*"))])
    (agent,) = cluster.processes("h100", "gpuyard.agent")
    os.kill(agent, signal.SIGKILL)
    machine.restore_calls()

    cluster.wait_allocatable("h100", 4, SMALL)
    cluster.set_layout("h100", "all-balanced")
    assert [[len(i["slices"]) for i in gpu] for gpu in instances(cluster, "h100")] == [[1] * 4] * 2


def test_single_on_a_mixed_layout_is_refused_and_the_node_keeps_serving(cluster):
    cluster.set_layout("h100", "all-balanced")
    cluster.set_policy(nodeSelector={"kubernetes.io/hostname": "h100"}, mig={"strategy": "single"})
    assert "one shape" in cluster.wait_reason("h100", "PolicyApplied", "Refused")["message"]
    cluster.run(pod("h100", "true", resource=MEDIUM))

    cluster.set_layout("h100", "all-2g.20gb")
    cluster.wait_allocatable("h100", 6)
    assert cluster.allocatable("h100", MEDIUM) == 0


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

    doubled = cluster.start(pod("h100", gpus=2))
    assert cluster.shell(doubled, "nvidia-smi -L").count("GPU-") == 1
    eventually(lambda: cluster.events(doubled, "FewerGpusThanRequested"))
    cluster.delete(doubled)
    eventually(lambda: not cluster.pod(doubled))

    cluster.delete(alone)
    cluster.wait_allocatable("h100", 6)
    pairs = [cluster.start(pod("h100", gpus=2)) for _ in range(3)]
    assert [cluster.shell(name, "nvidia-smi -L").count("GPU-") for name in pairs] == [2] * 3
    told = [len(cluster.events(name, "FewerGpusThanRequested")) for name in (doubled, *pairs)]
    assert told == [1, 0, 0, 0]
    cluster.clear()

    rule = {"resource": GPU, "replicas": 2, "rename": f"{GPU}.shared", "limitOne": True}
    cluster.set_policy(nodeSelector=selector, sharing=[rule], exclude=[0])
    cluster.wait_allocatable("h100", 2, f"{GPU}.shared")
    cluster.wait_allocatable("h100", 0)


def test_a_new_node_offers_nothing_before_its_layout_is_in_place(cluster):
    whole = cluster.create(pod("new"))
    small = cluster.create(pod("new", "true", resource=SMALL))
    cluster.sandbox.add_node(
        NodeSpec("new", "h100-80gb:1", labels={names.LAYOUT_LABEL: "all-1g.10gb"})
    )
    cluster.wait_phase(small, "Succeeded")
    assert GPU not in cluster.node("new")["status"]["capacity"]
    assert "nodeName" not in cluster.pod(whole)["spec"]
