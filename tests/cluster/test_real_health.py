"""Health signals on this machine's real GPU. Run with `-s` to see what the driver said.

A pod's CUDA kernel writes to an illegal address, which ends only that pod's own CUDA context.
Nothing here resets the GPU or changes a setting, and the kernel log is only read.
"""

import asyncio
import json
import os
import re
import subprocess
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpuyard.agent import checkpoint
from gpuyard.api import names
from gpuyard.host import reslice
from gpuyard.host.kernel_log import KernelLog
from gpuyard.host.reset import NvidiaSmi
from gpuyard.host.root import Root
from gpuyard.host.scan import Scanner
from gpuyard.kube import kinds
from gpuyard.model.problems import RESETTING
from gpuyard.sandbox.cluster import NodeSpec
from tests.cluster.helpers import Cluster, eventually, pod
from tests.exposition import scrape_agent

pytestmark = pytest.mark.skipif(
    not Path("/dev/nvidiactl").exists(), reason="needs a real NVIDIA GPU"
)

ILLEGAL_ADDRESS = """
from gpuyard.host.cuda import vector_add
broken = vector_add.PTX.replace(b"ld.param.u64 %psum, [sum];", b"mov.u64 %psum, 4096;")
assert broken != vector_add.PTX
vector_add.PTX = broken
vector_add.main()
"""
# The agent polls the GPU's health and recovery action every 10 s.
ONE_HEALTH_POLL_SECONDS = 12


@pytest.fixture(scope="module")
def cluster(start_sandbox):
    with start_sandbox(NodeSpec("gpu", "host")) as sandbox, Cluster(sandbox) as cluster:
        yield cluster


def start_job(cluster):
    """Runs the kernel in a pod that repair could evict. Returns the pod's name and output."""
    script = 'python3 -c "$SOURCE" 2>&1; echo finished; exec sleep 600'
    source = {"name": "SOURCE", "value": ILLEGAL_ADDRESS}
    job = pod("gpu", script, image=cluster.sandbox.images.gpuyard, env=[source])
    labels = {"app": "illegal-address"}
    template = {"metadata": {"labels": labels}, "spec": job["spec"] | {"restartPolicy": "Always"}}
    replica_set = {
        "apiVersion": "apps/v1",
        "kind": "ReplicaSet",
        "metadata": {"name": "illegal-address", "namespace": "default"},
        "spec": {"selector": {"matchLabels": labels}, "template": template},
    }
    cluster.sandbox.kubectl("create", "-f", "-", stdin=json.dumps(replica_set))
    name = eventually(lambda: job_pods(cluster), seconds=20)[0]["metadata"]["name"]
    cluster.wait_phase(name, "Running", seconds=30)

    def output():
        printed = cluster.sandbox.kubectl("logs", name).stdout
        assert "finished" in printed, printed
        return printed

    return name, eventually(output, seconds=30, every=0.3)


def job_pods(cluster):
    return cluster.api("list", kinds.POD, dict, namespace="default")


def xid_counts(scrape):
    return {int(xid): n for xid, n in scrape.by("xid", "gpuyard_xid_errors_total").items()}


@pytest.fixture(scope="module")
def seen(cluster):
    """Raises the application's Xid, and returns all that was seen, having printed it."""
    cluster.wait_reason("gpu", "Ready", "Offered")
    with closing(KernelLog(Root(Path("/")))) as log:
        earlier = Counter(each.event.xid for each in log.read())
        counted_earlier = xid_counts(scrape_agent(cluster, "gpu"))
        offered = cluster.allocatable("gpu")
        name, output = start_job(cluster)
        time.sleep(ONE_HEALTH_POLL_SECONDS)  # The tests are about what does not happen meanwhile.
        lines = list(log.read())
    scrape = scrape_agent(cluster, "gpu")
    agent = cluster.agent("gpu")["metadata"]["name"]
    state_file = Root(cluster.sandbox.node("gpu").root) / checkpoint.PATH
    warnings = cluster.api("list", kinds.EVENT, dict, fields="type=Warning")
    found = SimpleNamespace(
        xids_logged_earlier=earlier,
        xids_counted_earlier=counted_earlier,
        offered=offered,
        pod=name,
        output=output,
        lines=lines,
        counts=xid_counts(scrape),
        kinds=set(scrape.by("kind", "gpuyard_xid_errors_total")),
        readable=scrape.values("gpuyard_kernel_log_readable"),
        position=json.loads(state_file.read_text()).get("kernel_log_position"),
        gpu_node=cluster.get(kinds.GPU_NODE, "gpu"),
        warnings=[each["message"] for each in warnings if "gpuyard" in str(each.get("source"))],
        agent_log=cluster.sandbox.kubectl("logs", "-n", names.NAMESPACE, agent).stdout,
    )
    for key, value in vars(found).items():
        shown = (value.get("spec"), value["status"]["gpus"]) if key == "gpu_node" else value
        print(f"\n{key}: {shown}")
    return found


def test_the_agent_reads_the_kernel_log_and_stores_its_position(seen):
    assert seen.readable == [1]
    assert seen.lines, "The driver logged no Xid that the parser knows. Compare with `dmesg`."
    assert f"Xid {seen.lines[0].event.xid} in the kernel log" in seen.agent_log
    assert seen.position >= seen.lines[0].sequence


def test_the_agent_registers_nvmls_newer_events_and_still_gets_xids(seen):
    for event in ("GpuUnavailable", "GpuRecoveryAction", "DramRetirementFailure"):
        assert event in seen.agent_log
    assert "as an NVML event" in seen.agent_log


def test_xids_from_before_the_first_agent_do_not_count(seen):
    assert seen.xids_counted_earlier == {}


def test_an_applications_xid_is_counted_once(seen):
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in seen.output
    assert seen.kinds == {"application"}
    # The usual result is one line and one event for Xid 31. Counting both would give two.
    logged = Counter(each.event.xid for each in seen.lines)
    assert logged.keys() <= seen.counts.keys()
    assert {xid: n for xid, n in seen.counts.items() if n > max(logged[xid], 1)} == {}


def test_an_applications_xid_causes_no_fault_eviction_or_repair(cluster, seen):
    assert seen.counts
    for gpu in seen.gpu_node["status"]["gpus"]:
        assert gpu["state"] == "Ready"
        assert not {"fault", "activeFaults", "recentFaults", "lastReset"} & gpu.keys()
    spec = seen.gpu_node.get("spec", {})
    assert not any(spec.get(key) for key in ("approvedResets", "approvedReboot", "repairs"))
    assert seen.warnings == []
    assert cluster.allocatable("gpu") == seen.offered > 0
    (running,) = job_pods(cluster)
    assert running["metadata"]["name"] == seen.pod
    assert "deletionTimestamp" not in running["metadata"]


def open_gpus(nvml):
    files = map(os.path.realpath, Path(f"/proc/{nvml._process.pid}/fd").iterdir())
    return {each for each in files if re.fullmatch(r"/dev/nvidia\d+", each)}


async def test_nvml_closes_the_gpus_for_a_reset_and_a_call_waits_until_they_are_open(tmp_path):
    scanner = Scanner(Root(Path("/")), tmp_path)
    nvml = scanner.nvml
    try:
        before = await scanner.scan()
        card = next(card for card in before.cards if card.gpu)
        assert f"/dev/nvidia{card.gpu.minor}" in open_gpus(nvml)

        nvml.detached = True
        await reslice.release(nvml)
        waiting = asyncio.create_task(nvml.describe(card.pci.address))
        during = await scanner.scan({each.pci.address: RESETTING for each in before.cards})
        assert (during.driver, open_gpus(nvml), waiting.done()) == (before.driver, set(), False)

        smi = NvidiaSmi(scanner.root, scanner.files, nvml.environment)
        kept_open = await smi.persistence_mode(card.gpu.uuid)
        listing = subprocess.check_output(["nvidia-smi", "-q", "-i", card.gpu.uuid], text=True)
        assert kept_open == bool(re.search("Persistence Mode +: Enabled", listing))

        nvml.detached = False
        await reslice.release(nvml)
        assert await waiting == card.gpu
    finally:
        await reslice.release(nvml)
