"""Faults on simulated GPUs: what goes, what stays, and what comes back."""

import json
import signal
import time

import pytest

from gpuyard.errors import GpuyardError
from gpuyard.kube import kinds
from gpuyard.sandbox.cluster import NodeSpec
from tests.cluster.helpers import Cluster, eventually, is_ready, kill, pod

SMALL = "nvidia.com/mig-1g.10gb"


@pytest.fixture(scope="module")
def running(start_sandbox):
    with start_sandbox(NodeSpec("gpu", "h100-80gb:8")) as sandbox, Cluster(sandbox) as cluster:
        cluster.machine = sandbox.node("gpu").machine
        yield cluster


@pytest.fixture
def cluster(running):
    yield running
    running.clear()
    for gpu in range(8):
        running.machine.fault(gpu, "clear")
    release(running, *running.machine.uuids)
    running.wait_reason("gpu", "Ready", "Offered")


def release(cluster, *uuids):
    order = {"by": "test", "time": str(time.time())}
    spec = {"released": dict.fromkeys(uuids, order), "quarantine": dict.fromkeys(uuids)}
    cluster.api("patch", kinds.GPU_NODE, "gpu", {"spec": spec})


def wait_out(cluster, reasons, node="gpu"):
    """Until just these GPUs are out, each for its reason."""

    def reached():
        gpus = cluster.report(node)["gpus"]
        assert {gpu["index"]: gpu["reason"] for gpu in gpus if gpu["state"] != "Ready"} == reasons
        return cluster.allocatable(node) == len(gpus) - len(reasons)

    eventually(reached)


def held_by(cluster, name):
    listed = cluster.shell(name, "nvidia-smi -L")
    return {gpu for gpu, uuid in enumerate(cluster.machine.uuids) if uuid in listed}


FAULTS = [
    ("xid", 79, "Xid79"),
    ("ecc", None, "Xid48"),
    ("lost", None, "GpuLost"),
    ("hang", None, "GpuNotResponding"),
    ("remap-pending", None, "RowRemapPending"),
    ("narrow-link", None, "PcieLinkNarrowed"),
    ("nvlink-down", None, "NvLinkDown"),
    ("overheat", None, "ThermalSlowdown"),
]


@pytest.mark.parametrize(("gpu", "fault"), list(enumerate(FAULTS)), ids=[f[0] for f in FAULTS])
def test_a_fault_takes_one_gpu_and_it_returns_after_real_work(cluster, gpu, fault):
    kind, code, reason = fault
    contexts = cluster.machine.contexts_created(gpu)
    cluster.machine.fault(gpu, kind, code)
    wait_out(cluster, {gpu: reason})
    assert held_by(cluster, cluster.start(pod("gpu", gpus=7))) == set(range(8)) - {gpu}
    eventually(lambda: cluster.events("gpu", reason))
    wait_out(cluster, {gpu: reason})

    cluster.machine.fault(gpu, "clear")

    wait_out(cluster, {})
    assert cluster.machine.contexts_created(gpu) > contexts
    assert "fault" not in cluster.report("gpu")["gpus"][gpu]


def test_the_holder_is_told_and_its_gpu_is_retested_only_when_it_has_gone(cluster):
    holder = cluster.start(pod("gpu"))
    (gpu,) = held_by(cluster, holder)
    before, contexts = cluster.container(holder), cluster.machine.contexts_created(gpu)
    for code in (13, 31, 43, 69):
        cluster.machine.fault((gpu + 1) % 8, "xid", code)
    cluster.machine.fault(gpu, "xid", 119)
    wait_out(cluster, {gpu: "Xid119"})
    eventually(lambda: cluster.events(holder, "Xid119"))

    # A second GPU that is idle shows when a retest would have been due.
    idle = (gpu + 2) % 8
    cluster.machine.fault(gpu, "clear")
    cluster.machine.fault(idle, "xid", 119)
    wait_out(cluster, {gpu: "Xid119", idle: "Xid119"})
    cluster.machine.fault(idle, "clear")
    wait_out(cluster, {gpu: "Xid119"})
    assert (cluster.container(holder), cluster.machine.contexts_created(gpu)) == (before, contexts)

    cluster.delete(holder)
    wait_out(cluster, {})


def test_verdicts_outlive_the_agent_and_a_reboot_lifts_only_those_that_need_a_reset(cluster):
    node = cluster.sandbox.node("gpu")
    cluster.machine.fault(0, "xid", 48)
    cluster.machine.fault(1, "remap-failed")
    both = {0: "Xid48", 1: "RowRemapFailed"}
    wait_out(cluster, both)
    node.restart("agent")
    wait_out(cluster, both)
    node.reboot()
    wait_out(cluster, {1: "RowRemapFailed"})

    release(cluster, cluster.machine.uuids[1])
    wait_out(cluster, {})


def test_faults_outlive_a_damaged_state_file_and_an_earlier_release(cluster):
    node = cluster.sandbox.node("gpu")
    release(cluster, *cluster.machine.uuids)
    file = node.root / "var/lib/gpuyard/state.json"
    time_of_release = cluster.get(kinds.GPU_NODE, "gpu")["spec"]["released"].popitem()[1]["time"]
    eventually(lambda: time_of_release in file.read_text())
    # Nothing in the card's counters shows this fault, so only a record keeps the GPU out.
    cluster.machine.fault(0, "xid", 64)
    wait_out(cluster, {0: "Xid64"})

    agent = cluster.processes("gpu", "gpuyard.agent")
    kill(agent, signal.SIGSTOP)
    file.write_text("{")
    kill(agent)
    eventually(lambda: file.read_text() != "{" and is_ready(cluster.agent("gpu")))
    eventually(lambda: len(json.loads(file.read_text())["proofs"]) == 7)
    verdict = json.loads(file.read_text())["records"][cluster.machine.uuids[0]]["verdict"]
    assert (verdict["reason"], verdict["recovery"]) == ("Xid64", "service")
    wait_out(cluster, {0: "Xid64"})


def test_for_maintenance_the_agent_lets_go_so_that_a_card_can_be_reset(cluster):
    cluster.machine.fault(2, "xid", 48)
    wait_out(cluster, {2: "Xid48"})
    with pytest.raises(GpuyardError, match="in use"):
        cluster.machine.reset(2)
    cluster.api("patch", kinds.GPU_NODE, "gpu", {"spec": {"maintenance": True}})
    cluster.wait_reason("gpu", "DriverReady", "DriverReleased")
    cluster.wait_allocatable("gpu", 0)
    cluster.machine.reset(2)
    cluster.api("patch", kinds.GPU_NODE, "gpu", {"spec": {"maintenance": None}})
    wait_out(cluster, {})


def test_a_gpu_that_fails_its_retest_stays_out(cluster):
    cluster.machine.fault(3, "xid", 119)
    wait_out(cluster, {3: "Xid119"})
    contexts = cluster.machine.contexts_created(3)
    cluster.machine.fault(3, "clear")
    cluster.machine.miscompute(3)
    eventually(lambda: cluster.machine.contexts_created(3) >= contexts + 2)
    wait_out(cluster, {3: "Xid119"})


def test_a_fault_of_one_slice_withdraws_that_slice_alone(cluster):
    entry = {"devices": [7], "mig-enabled": True, "mig-devices": {"1g.10gb": 7}}
    cluster.set_policy(mig={"layouts": {"last": [entry]}})
    cluster.set_layout("gpu", "last")
    struck = cluster.report("gpu")["gpus"][7]["instances"][2]["slices"][0]["uuid"]

    cluster.machine.set_processes(7, [4242], device=struck)
    cluster.machine.fault_slice(7, struck, 119)

    cluster.wait_allocatable("gpu", 6, SMALL)
    eventually(lambda: cluster.report("gpu")["gpus"][7].get("withheld") == {struck: "Xid119"})
    assert cluster.allocatable("gpu") == 7
    cluster.machine.set_processes(7, [], device=struck)
    cluster.wait_allocatable("gpu", 7, SMALL)
    cluster.set_layout("gpu", "all-disabled")


def test_a_signal_on_most_of_the_cluster_raises_an_alarm_and_offers_no_faulty_gpu(cluster):
    other = cluster.sandbox.add_node(NodeSpec("other", "h100-80gb:2"))
    cluster.wait_allocatable("other", 2)
    for gpu in range(8):
        cluster.machine.fault(gpu, "overheat")
    cluster.wait_allocatable("gpu", 0)

    other.machine.fault(0, "overheat")

    assert "9 of 10 GPUs" in eventually(lambda: cluster.events("gpu", "FaultAlarm"))[0]["message"]
    assert "distrustedFaults" not in cluster.get(kinds.GPU_NODE, "gpu").get("spec", {})

    # As an earlier controller left it. The quarantine shows when the agent has read the spec.
    order = {"by": "test", "time": "now"}
    spec = {"distrustedFaults": ["ThermalSlowdown"], "quarantine": {other.machine.uuids[1]: order}}
    cluster.api("patch", kinds.GPU_NODE, "other", {"spec": spec})
    wait_out(cluster, {0: "ThermalSlowdown", 1: "Quarantined"}, "other")
    wait_out(cluster, dict.fromkeys(range(8), "ThermalSlowdown"))
