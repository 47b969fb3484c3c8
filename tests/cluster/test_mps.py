"""MPS servers under the real kubelet and containerd, with simulated GPUs and MPS programs."""

import json
import platform

import pytest

from gpuyard.api import names
from gpuyard.hook.mps import PIPE_DIRECTORY, records
from gpuyard.kube import kinds
from gpuyard.sandbox.cluster import NodeSpec
from tests.cluster import mps
from tests.cluster.helpers import STAY, Cluster, eventually
from tests.cluster.installing import uninstall
from tests.cluster.mps import NODE, fraction_pod, on_node
from tests.commands import gpuyard

# Takes up to MIB of the simulated GPU, prints how much it got, and keeps that if told to stay.
CLIENT = f"""
import sys, time
from ctypes import *
cuda = CDLL("/host/usr/lib/{platform.machine()}-linux-gnu/libcuda.so.1")
assert not cuda.cuInit(0) and not cuda.cuCtxCreate_v2(byref(c_void_p()), 0, 0)
got = 0
while got < int(sys.argv[1]) and not cuda.cuMemAlloc_v2(byref(c_uint64()), c_size_t(256 << 20)):
    got += 256
print(got, flush=True)
while sys.argv[2:] and not cuda.cuCtxSynchronize():
    time.sleep(0.2)
"""
TAKE = 'python3 -c "$CLIENT"'


@pytest.fixture(scope="module")
def shared_cluster(start_sandbox):
    with start_sandbox(NodeSpec(NODE, "l4:1")) as sandbox, Cluster(sandbox) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    mps.set_mode(shared_cluster, "isolated")
    yield shared_cluster
    shared_cluster.clear()
    mps.wait_until_no_server(shared_cluster)


def cuda_pod(cluster, gib, script=STAY, spec=None, **options):
    """The simulated CUDA library needs the node's state, so the pod mounts the node's root."""
    return fraction_pod(
        gib,
        script,
        image=cluster.sandbox.images.gpuyard,
        env=[{"name": "CLIENT", "value": CLIENT}],
        securityContext={"runAsUser": 0},
        volumeMounts=[{"name": "host", "mountPath": "/host"}],
        spec={"volumes": [{"name": "host", "hostPath": {"path": "/"}}], **(spec or {})},
        **options,
    )


def start_working(cluster, gib, **options):
    """Starts a pod whose process fills its fraction, and ends if it loses its server."""
    name = cluster.start(cuda_pod(cluster, gib, f"exec {TAKE} 99999 stay", **options))
    eventually(lambda: cluster.sandbox.kubectl("logs", name).stdout == f"{gib * 1024}\n")
    return name


def run_agent_on(cluster, selector):
    patch = {"spec": {"template": {"spec": {"nodeSelector": selector}}}}
    cluster.api("patch", kinds.DAEMON_SET, names.AGENT, patch, namespace=names.NAMESPACE)


def most(cluster, name, prefix=""):
    return int(cluster.shell(name, f"{prefix} {TAKE} 9216"))


def test_each_container_has_a_confined_server_with_its_limit(cluster):
    first = cluster.create(cuda_pod(cluster, 6))
    plain = fraction_pod(
        2,
        f"echo '$(GPUYARD_GPU_USABLE_FRACTION)'; {STAY}",
        env=[
            {"name": "CUDA_MPS_PIPE_DIRECTORY", "value": "/elsewhere"},
            {"name": "XLA_PYTHON_CLIENT_MEM_FRACTION", "value": "0.01"},
        ],
        securityContext={"runAsUser": 1000, "readOnlyRootFilesystem": True},
        volumeMounts=[{"name": "shm", "mountPath": "/dev/shm"}],
        spec={"volumes": [{"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "99Mi"}}]},
    )
    second = cluster.start(plain)
    cluster.wait_phase(first, "Running")
    assert most(cluster, first, "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0=9G") == 6144
    assert mps.server_of(cluster, first) != mps.server_of(cluster, second)

    variables = dict(line.split("=", 1) for line in cluster.shell(second, "env").splitlines())
    assert variables["CUDA_MPS_PIPE_DIRECTORY"] == PIPE_DIRECTORY
    assert variables["XLA_PYTHON_CLIENT_MEM_FRACTION"] == "0.01"
    assert variables["GPUYARD_GPU_MEMORY_MIB"] == "2048"
    assert cluster.sandbox.kubectl("logs", second).stdout == "0.0628\n"
    assert variables["PYTORCH_ALLOC_CONF"] == "per_process_memory_fraction:0.0889"
    assert cluster.shell(second, f"ls {PIPE_DIRECTORY}") == "control\n"
    assert "/volumes/kubernetes.io~empty-dir/shm" in on_node(cluster, "cat /proc/mounts")
    assert cluster.shell(second, "grep -c ' /dev/shm ' /proc/mounts") == "1\n"
    as_root = f"echo quit | nvidia-cuda-mps-control; touch {PIPE_DIRECTORY}/new 2>&1; true"
    refused, read_only = cluster.shell(first, as_root).splitlines()
    assert refused.startswith("Not enough privilege")
    assert read_only.endswith("Read-only file system")

    daemon = mps.daemon_of(cluster, first)
    assert int(mps.status_field(cluster, daemon, "CapEff"), 16) == 0
    assert on_node(cluster, f"cat /proc/{daemon}/cgroup") == on_node(cluster, "cat /proc/1/cgroup")
    assert not {"etc", "run", "var"} & set(on_node(cluster, f"ls /proc/{daemon}/root/").split())
    cluster.delete(first)
    eventually(lambda: list(mps.servers(cluster).values()) == [{second}])


def test_the_watchdog_ends_only_the_processes_of_pods_over_their_limit(cluster):
    forks, avoids = (cluster.create(cuda_pod(cluster, 2)) for _ in range(2))
    neighbour = start_working(cluster, 6)
    before = cluster.container(neighbour)
    for name in (forks, avoids):
        cluster.wait_phase(name, "Running")
    twice = f"{TAKE} 1536 stay & a=$!; {TAKE} 1536 stay & wait $!; echo $?; wait $a; echo $?"
    assert cluster.shell(forks, twice).split() == ["1536", "1536", "137", "137"]
    assert cluster.shell(forks, f"grep -c ^terminated {PIPE_DIRECTORY}/control") == "2\n"
    outside = f"env -u CUDA_MPS_PIPE_DIRECTORY {TAKE} 4096 stay; echo $?"
    assert cluster.shell(avoids, outside).split() == ["4096", "137"]
    for name, used in ((forks, 3072), (avoids, 4096)):
        (event,) = eventually(lambda name=name: cluster.events(name, "GpuMemoryExceeded"))
        assert f"{used} MiB" in event["message"]
        assert "running" in cluster.container(name)[1]
    assert cluster.container(neighbour) == before
    assert not cluster.events(neighbour, "GpuMemoryExceeded")


def test_servers_outlive_the_agent_and_containers_restart_without_it(cluster):
    working = start_working(cluster, 6)
    restarts = cluster.start(cuda_pod(cluster, 2, spec={"restartPolicy": "Always"}))
    before, daemon = cluster.container(working), mps.daemon_of(cluster, working)
    # A supervisor that was killed is replaced by the agent, and must outlive that agent too.
    supervisor = mps.status_field(cluster, daemon, "PPid")
    stop = f"{mps.server_of(cluster, working)}/stop"
    on_node(cluster, f"kill -9 {supervisor}")
    eventually(lambda: stop in on_node(cluster, "ls -l /proc/[0-9]*/fd/ 2>/dev/null"))

    run_agent_on(cluster, {"no": "node"})
    try:
        eventually(lambda: not cluster.agent(NODE))
        assert stop in on_node(cluster, "ls -l /proc/[0-9]*/fd/ 2>/dev/null")
        cluster.sandbox.node(NODE).restart("containerd")
        old = mps.server_of(cluster, restarts)
        cluster.sandbox.kubectl("exec", restarts, "--", "kill", "1", check=False)
        eventually(lambda: (it := cluster.container(restarts))[2] == 1 and "running" in it[1])
        assert mps.server_of(cluster, restarts) != old
        assert most(cluster, restarts) == 2048
    finally:
        run_agent_on(cluster, None)
    eventually(lambda: cluster.allocatable(NODE, "nvidia.com/gpu-6gb"))
    assert (cluster.container(working), mps.daemon_of(cluster, working)) == (before, daemon)


def test_a_daemon_that_dies_comes_back_with_its_limit(cluster):
    name = cluster.start(cuda_pod(cluster, 2))
    old = mps.daemon_of(cluster, name)
    on_node(cluster, f"kill -9 {old}")
    eventually(lambda: mps.daemon_of(cluster, name) != old)
    eventually(lambda: cluster.shell(name, f"ls {PIPE_DIRECTORY}"))
    assert most(cluster, name) == 2048
    assert len([line for line in mps.mps_processes(cluster) if "mps-server" in line]) == 1


def test_an_init_container_and_a_container_with_two_sizes_have_their_own_limits(cluster):
    manifest = cuda_pod(cluster, 2, f"{TAKE} 9216")
    (main,) = manifest["spec"]["containers"]
    manifest["spec"]["initContainers"] = [main | {"name": "init"}]
    main["resources"] = {"limits": {"nvidia.com/gpu-2gb": "1", "nvidia.com/gpu-6gb": "1"}}
    assert cluster.run(manifest) == "8192\n"
    name = manifest["metadata"]["name"]
    assert cluster.sandbox.kubectl("logs", name, "-c", "init").stdout == "2048\n"


def test_under_concurrent_a_namespace_shares_a_server_and_each_pod_keeps_its_limit(cluster):
    mps.set_mode(cluster, "concurrent")
    cluster.sandbox.kubectl("create", "namespace", "other")
    first = start_working(cluster, 6, spec={"terminationGracePeriodSeconds": 5})
    second = start_working(cluster, 2)
    foreign = cluster.create(fraction_pod(2, namespace="other"))
    try:
        eventually(
            lambda: sorted(mps.servers(cluster).values(), key=len) == [{foreign}, {first, second}]
        )
        before = cluster.container(second), mps.daemon_of(cluster, second)
        cluster.delete(first)
        eventually(lambda: {second} in mps.servers(cluster).values())
        assert (cluster.container(second), mps.daemon_of(cluster, second)) == before
        # The first pod ignored SIGTERM. MPS ended its work before kubelet killed it.
        ended = cluster.shell(second, f"grep ^terminated {PIPE_DIRECTORY}/control")
        assert len(set(ended.splitlines())) == 1
    finally:
        cluster.api("delete", kinds.POD, foreign, namespace="other")


def test_a_container_whose_server_cannot_start_does_not_start(cluster):
    cluster.run(fraction_pod(2, "true"))
    program = "/usr/bin/nvidia-cuda-mps-control"
    on_node(cluster, f"chmod -x {program}")
    try:
        status = cluster.wait_phase(cluster.create(fraction_pod(2)), "Failed")
    finally:
        on_node(cluster, f"chmod +x {program}")
    ended = status["containerStatuses"][0]["state"]["terminated"]
    assert ended["reason"] == "StartError"
    assert "cannot limit this container's GPU memory" in ended["message"]


def test_a_reset_ends_a_server_that_no_pod_uses(cluster):
    name = cluster.start(fraction_pod(2))
    directory = mps.server_of(cluster, name)
    # The node's first process stands in for a container that kubelet has lost.
    member = json.loads(on_node(cluster, f"cat {directory}/members/*.json"))
    start_time = on_node(cluster, "cat /proc/1/stat").rpartition(")")[2].split()[19]
    lost = json.dumps(member | {"id": "lost", "pid": 1, "start_time": start_time})
    on_node(cluster, f"echo '{lost}' > {directory}/members/lost.json")
    cluster.clear()
    assert mps.servers(cluster) == {directory: {name}}
    result = gpuyard("gpu", "reset", NODE, 0, "--timeout", 60, sandbox=cluster.sandbox)
    assert result.exit_code == 0, result.output
    assert cluster.sandbox.node(NODE).machine.resets(0) == 1
    assert not mps.servers(cluster)


@pytest.mark.slow
def test_a_deleted_pods_work_is_ended_also_during_another_gpus_reset(start_sandbox):
    with start_sandbox(NodeSpec(NODE, "l4:2")) as sandbox, Cluster(sandbox) as cluster:
        mps.set_mode(cluster, "concurrent")
        first = start_working(cluster, 6, spec={"terminationGracePeriodSeconds": 5})
        second = start_working(cluster, 2)
        assert list(mps.servers(cluster).values()) == [{first, second}]
        gpus = cluster.report(NODE)["gpus"]
        (free,) = (gpu for gpu in gpus if not gpu.get("fractions"))
        sandbox.node(NODE).machine.set_reset(free["index"], seconds=120)
        request = {"spec": {"approvedResets": {free["uuid"]: {"id": "slow"}}}}
        cluster.api("patch", kinds.GPU_NODE, NODE, request)
        eventually(lambda: cluster.report(NODE)["gpus"][free["index"]]["reason"] == "Resetting")

        cluster.delete(first)

        eventually(lambda: {second} in mps.servers(cluster).values())
        assert "terminated" in cluster.shell(second, f"cat {PIPE_DIRECTORY}/control")


@pytest.mark.slow
def test_uninstall_ends_the_servers_only_if_forced(start_sandbox):
    with start_sandbox(NodeSpec(NODE, "l4:1")) as sandbox, Cluster(sandbox) as cluster:
        mps.set_mode(cluster, "isolated")
        name, other = (cluster.start(fraction_pod(2)) for _ in range(2))
        assert name in gpuyard("uninstall", "--yes", sandbox=sandbox).stderr
        assert len(mps.servers(cluster)) == 2
        # A supervisor that is killed after the agent has gone leaves its daemon behind.
        run_agent_on(cluster, {"no": "node"})
        eventually(lambda: not cluster.agent(NODE))
        supervisor = mps.status_field(cluster, mps.daemon_of(cluster, other), "PPid")
        on_node(cluster, f"kill -9 {supervisor}")
        assert uninstall(cluster, "--yes", "--force").exit_code == 0
        assert not mps.mps_processes(cluster)
        assert not on_node(cluster, f"ls /run/cdi {records.DIRECTORY} | grep -v :")
