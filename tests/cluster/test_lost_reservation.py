"""Kubelet forgets that a device is taken, and offers it for a second pod.

It reserves a device, calls Allocate, and only then records the pod. A call to its pod-resources
socket in between, if any pod has just ended, rebuilds the reservations from those records.
"""

import asyncio
import re
from pathlib import Path

import pytest

from gpuyard.kubelet import deviceplugin_pb2 as pb
from gpuyard.kubelet.resources import PodResources
from gpuyard.kubelet.rpc import KubeletError, call
from gpuyard.sandbox.cluster import NodeSpec
from tests.cluster.helpers import STAY, Cluster, eventually, pod

# The real agent, but for an Allocate that lasts until the test removes a file.
SLOW = """
import pathlib, time
from gpuyard.agent import __main__
from gpuyard.agent.actuate import injection
answer, gate = injection.Injection.allocate_response, pathlib.Path("/host/run/gate")

def slowly(*arguments):
    if gate.exists():
        gate.with_name("waiting").touch()
    while gate.exists():
        time.sleep(0.05)
    return answer(*arguments)

injection.Injection.allocate_response = slowly
__main__.main()
"""
LINGER = "trap 'echo ending' TERM; until [ -e /node/end ]; do sleep 0.1; done"


@pytest.fixture(scope="module")
def running(start_sandbox):
    with start_sandbox(NodeSpec("gpu", "l4:4")) as sandbox, Cluster(sandbox) as cluster:
        cluster.run_agents_as(SLOW, "gpu")
        cluster.wait_allocatable("gpu", 4)
        yield cluster


@pytest.fixture
def cluster(running, monkeypatch):
    # From here the paths of the node's sockets are short enough.
    monkeypatch.chdir(running.sandbox.node("gpu").root / "var/lib/kubelet")
    yield running
    running.clear()


def start_forgotten(cluster, manifest):
    """Starts a pod, and has another one end while kubelet waits for the first one's Allocate."""
    run = cluster.sandbox.node("gpu").root / "run"
    spec = {
        "terminationGracePeriodSeconds": 300,
        "volumes": [{"name": "node", "hostPath": {"path": "/run"}}],
    }
    mounts = [{"name": "node", "mountPath": "/node"}]
    ending = cluster.start(pod("gpu", LINGER, spec=spec, volumeMounts=mounts))
    cluster.delete(ending)
    eventually(lambda: cluster.sandbox.kubectl("logs", ending).stdout)
    (run / "gate").touch()
    name = cluster.create(manifest)
    eventually((run / "waiting").exists)
    (run / "end").touch()
    kubelet = PodResources(Path("pod-resources"))
    eventually(
        lambda: not any(each.pod.endswith(ending) for each in asyncio.run(kubelet.allocations()))
    )
    for file in ("gate", "waiting", "end"):
        (run / file).unlink()
    cluster.wait_phase(name, "Running")
    return name


def gpus_of(cluster, name, container="main"):
    def listed():
        log = cluster.sandbox.kubectl("logs", name, "-c", container).stdout
        return re.findall(r"GPU-[0-9a-f-]{36}", log)

    return eventually(listed)


@pytest.mark.parametrize("container", ["main", "init"])
def test_a_device_that_kubelet_forgot_goes_to_no_second_pod(cluster, container):
    manifest = pod("gpu", f"nvidia-smi -L; {STAY}")
    if container == "init":
        init = pod("gpu", "nvidia-smi -L", name="init")["spec"]["containers"]
        manifest = pod("gpu", gpus=0, spec={"initContainers": init})
    held = gpus_of(cluster, start_forgotten(cluster, manifest), container)
    for _ in range(3):
        held += gpus_of(cluster, cluster.start(pod("gpu", f"nvidia-smi -L; {STAY}")))
    assert len(set(held)) == 4, held


def test_where_kubelet_leaves_no_choice_the_second_pod_is_refused(cluster):
    """A topology policy can leave it none. Here kubelet's own call is made by the test."""
    holder = cluster.start(pod("gpu", f"nvidia-smi -L; {STAY}"))
    request = pb.AllocateRequest()
    request.container_requests.add(devices_ids=gpus_of(cluster, holder))
    plugin = Path("device-plugins/gpuyard-gpu.sock")
    with pytest.raises(KubeletError, match=f"which default/{holder} holds"):
        asyncio.run(call(plugin, "/v1beta1.DevicePlugin/Allocate", request, pb.AllocateResponse))
