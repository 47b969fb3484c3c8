"""Metrics and health on this machine's real GPU. Run with `-s` to see what is compared.

The work runs on the host, beside the node. Nothing here changes a setting of the GPU.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from gpuyard.host import telemetry
from gpuyard.host.driver import find_driver
from gpuyard.host.root import Root
from gpuyard.host.scan import Scanner
from gpuyard.kube import kinds
from gpuyard.model.health import faults
from gpuyard.sandbox.cluster import NodeSpec
from tests.cluster.helpers import Cluster, eventually
from tests.exposition import scrape_agent

pytestmark = pytest.mark.skipif(
    not Path("/dev/nvidiactl").exists(), reason="needs a real NVIDIA GPU"
)

LOAD = """
import torch
a = torch.randn(8192, 8192, device="cuda", dtype=torch.float16)
b, incoming = torch.empty_like(a), torch.empty(2**22, device="cuda")
outgoing = torch.zeros(2**22).pin_memory()
torch.mm(a, a, out=b)
torch.cuda.synchronize()
print("working", flush=True)
while True:
    for _ in range(50):
        torch.mm(a, a, out=b)
        incoming.copy_(outgoing, non_blocking=True)
    torch.cuda.synchronize()
"""
BAD_ACCESS = """
#include <cstdio>
__global__ void store(int *where) { *where = 1; }
int main() {
    store<<<1, 1>>>((int *)4096);
    puts(cudaGetErrorName(cudaDeviceSynchronize()));
}
"""
# nvidia-smi's name for each, and how far apart two readings a few seconds apart may be.
COMPARED = {
    "DEV_GPU_UTIL": ("utilization.gpu", {"abs": 5}),
    "DEV_FB_USED": ("memory.used", {"abs": 16}),
    "DEV_POWER_USAGE": ("power.draw", {"rel": 0.1}),
    "DEV_GPU_TEMP": ("temperature.gpu", {"abs": 3}),
}
# What the load must add to each.
PROFILED = {
    "PROF_GR_ENGINE_ACTIVE": 0.5,
    "PROF_PIPE_TENSOR_ACTIVE": 0.1,
    "PROF_DRAM_ACTIVE": 0.01,
    "PROF_PCIE_RX_BYTES": 1e8,
}


@pytest.fixture(scope="module")
def cluster(start_sandbox):
    with start_sandbox(NodeSpec("gpu", "host")) as sandbox, Cluster(sandbox) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def gpu(cluster):
    return eventually(lambda: cluster.report("gpu").get("gpus"))[0]["uuid"]


@contextmanager
def load_on(gpu):
    if not importlib.util.find_spec("torch"):
        pytest.skip("torch is not installed")
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": gpu}
    command = [sys.executable, "-c", LOAD]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as load:
        try:
            assert load.stdout.readline() == "working\n"
            yield
        finally:
            load.kill()


def figures(cluster, gpu, names):
    scrape = scrape_agent(cluster, "gpu")
    found = {name: scrape.values(f"DCGM_FI_{name}", UUID=gpu) for name in names}
    assert all(found.values()), scrape.text
    return {name: values[0] for name, values in found.items()}


def nvidia_smi(gpu):
    smi = find_driver(Path("/")).others["/usr/bin/nvidia-smi"]
    fields = ",".join(field for field, _ in COMPARED.values())
    command = [smi, "-i", gpu, f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    row = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return dict(zip(COMPARED, map(float, row.split(",")), strict=True))


async def test_a_healthy_cards_health_signals_show_no_fault(tmp_path):
    scanner = Scanner(Root(Path("/")), tmp_path)
    try:
        address = next(card.pci.address for card in (await scanner.scan()).cards if card.gpu)
        first = await telemetry.read_health(scanner.nvml, address)
        print(f"\n{first}")
        assert first.pcie_width
        assert faults(await telemetry.read_health(scanner.nvml, address), first) == []
    finally:
        scanner.nvml.close()
        await scanner.nvml.wait_closed()


def test_under_load_the_figures_agree_with_nvidia_smi(cluster, gpu):
    def agree():
        ours, theirs = figures(cluster, gpu, COMPARED), nvidia_smi(gpu)
        print(f"\ngpuyard    {ours}\nnvidia-smi {theirs}")
        assert ours["DEV_GPU_UTIL"] > 80
        assert ours == {n: pytest.approx(theirs[n], **near) for n, (_, near) in COMPARED.items()}
        return True

    with load_on(gpu):
        eventually(agree, seconds=20, every=1)
        print(scrape_agent(cluster, "gpu").text)


def test_the_profiling_metrics_move(cluster, gpu):
    if int(cluster.labels("gpu")["nvidia.com/gpu.compute.major"]) < 9:
        pytest.skip("GPM needs Hopper or later")

    def at_rest():
        idle = figures(cluster, gpu, PROFILED)
        assert idle["PROF_GR_ENGINE_ACTIVE"] < 0.05
        return idle

    def moved():
        busy = figures(cluster, gpu, PROFILED)
        print(f"\nidle {idle}\nbusy {busy}")
        assert [name for name, rise in PROFILED.items() if busy[name] < idle[name] + rise] == []
        assert busy["PROF_GR_ENGINE_ACTIVE"] <= 1.01
        return True

    idle = eventually(at_rest, seconds=15, every=1)
    with load_on(gpu):
        eventually(moved, seconds=15, every=1)


def test_a_bad_memory_access_is_counted_and_does_not_withdraw_the_card(cluster, gpu, tmp_path):
    nvcc = shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")
    if not nvcc:
        pytest.skip("nvcc is not installed")
    (tmp_path / "bad.cu").write_text(BAD_ACCESS)
    subprocess.run([nvcc, "-arch=native", "-o", "bad", "bad.cu"], cwd=tmp_path, check=True)
    offered = cluster.allocatable("gpu")
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": gpu}
    outcome = subprocess.run([tmp_path / "bad"], env=environment, capture_output=True, text=True)
    assert outcome.stdout == "cudaErrorIllegalAddress\n", outcome

    def counted():
        return scrape_agent(cluster, "gpu").by("xid", "gpuyard_xid_errors_total", UUID=gpu)

    print(f"\nXids: {eventually(counted, seconds=10)}")
    scrape = scrape_agent(cluster, "gpu")
    assert scrape.by("kind", "gpuyard_xid_errors_total", UUID=gpu).keys() == {"application"}
    assert scrape.values("gpuyard_gpu_healthy", UUID=gpu) == [1]
    assert cluster.allocatable("gpu") == offered > 0


def test_no_alarm_was_raised_throughout(cluster):
    events = cluster.api("list", kinds.EVENT, dict, fields="involvedObject.name=gpu,type=Warning")
    ours = [each["message"] for each in events if "gpuyard" in str(each.get("source"))]
    assert ours == []
    assert cluster.condition("gpu", "Ready")["status"] == "True"
