"""Real work on this machine's real GPU. Run with `-s` to see what the pods print.

The pods' image is made from this machine's compiler and system libraries, with nothing of NVIDIA's
driver in it. The Python that runs the tests, with PyTorch, Triton and JAX, is mounted in.
"""

import importlib.util
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from gpuyard.host.driver import find_driver
from gpuyard.host.inspection import inspect
from gpuyard.sandbox import images, programs
from gpuyard.sandbox.cluster import NodeSpec
from tests.cluster.helpers import BINARIES, Cluster, eventually, pod

pytestmark = [
    pytest.mark.skipif(not Path("/dev/nvidiactl").exists(), reason="needs a real NVIDIA GPU"),
    pytest.mark.timeout(600),
]

IMAGE = "test.local/frameworks:1"
PYTHON = sorted({sys.prefix, sys.base_prefix} - {"/usr"})
USER = {"runAsUser": 1000, "readOnlyRootFilesystem": True, "capabilities": {"drop": ["ALL"]}}

TORCH = """
import torch
x = torch.arange(1024., device="cuda")
print("torch", torch.__version__, torch.cuda.get_device_name(), int((x + x).sum()))
"""
TRITON = """
import torch, triton, triton.language as tl

@triton.jit
def double(source, target, N: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(target + at, 2 * tl.load(source + at))

x = torch.arange(1024., device="cuda")
y = torch.zeros_like(x)
double[(1,)](x, y, 1024)
print("triton", triton.__version__, torch.cuda.get_device_name(), int(y.sum()))
"""
JAX = """
import jax, jax.numpy as jnp
y = jax.jit(lambda x: (x + x).sum())(jnp.arange(1024.))
print("jax", jax.__version__, y.device.device_kind, int(y))
"""


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """Triton compiles its launcher with gcc, which needs the headers and libraries beside it."""
    driver = set(find_driver(Path("/")).paths())
    multiarch = f"{platform.machine()}-linux-gnu"
    python = f"python{sys.version_info.major}.{sys.version_info.minor}"
    tools = ("gcc*", "cc", "as", "ld*", f"{multiarch}-*", "python3*", "file")
    files = [
        *(path for pattern in tools for path in Path("/usr/bin").glob(pattern)),
        *Path(f"/usr/lib/{multiarch}").glob("*.*"),
        # JAX compiles with these parts of the CUDA toolkit.
        *(Path("/usr/local/cuda", part) for part in ("bin/ptxas", "bin/nvlink", "nvvm/libdevice")),
        *Path("/usr/lib64").glob("ld-*"),
        *map(Path, ("/usr/include", "/usr/lib/gcc", "/usr/libexec/gcc", f"/usr/lib/{python}")),
    ]
    layer = {
        str(path): images.Symlink(str(path.readlink())) if path.is_symlink() else path
        for path in files
        if path.exists() and str(path) not in driver
    }
    layer |= {"/lib": images.Symlink("usr/lib"), "/lib64": images.Symlink("usr/lib64")}
    env = {"PATH": images.PATH, "NVIDIA_VISIBLE_DEVICES": "all", "HOME": "/tmp", "USER": "user"}
    base = images.busybox_layer(programs.ensure(BINARIES))
    path = tmp_path_factory.mktemp("images") / "frameworks.tar"
    images.write_archive(path, images.Image(IMAGE, [base | layer], env=env))
    return path


@pytest.fixture(scope="module", params=["cdi", "mounts"])
def cluster(request, start_sandbox, archive):
    node = NodeSpec("gpu", "host", cdi=request.param == "cdi")
    with start_sandbox(node, install=False, mounts=PYTHON) as sandbox, Cluster(sandbox) as cluster:
        sandbox.install(injection=request.param)
        sandbox.load(archive)
        cluster.wait_reason("gpu", "Ready", "Offered")
        eventually(lambda: cluster.report("gpu")["injection"] == request.param)
        yield cluster


def run(cluster, manifest):
    printed = cluster.run(manifest, seconds=240)
    print(f"\n[{cluster.report('gpu')['injection']}] {printed.strip()}")
    return printed


def python_pod(source, **options):
    folders = {f"python-{number}": path for number, path in enumerate(PYTHON)}
    volumes = [{"name": name, "hostPath": {"path": path}} for name, path in folders.items()]
    mounts = [{"name": name, "mountPath": path} for name, path in folders.items()]
    return pod(
        "gpu",
        f'printf %s "$SOURCE" > /tmp/job.py && {sys.executable} /tmp/job.py',
        image=IMAGE,
        env=[{"name": "SOURCE", "value": source}],
        securityContext=USER,
        volumeMounts=[*mounts, {"name": "tmp", "mountPath": "/tmp"}],
        spec={"volumes": [*volumes, {"name": "tmp", "emptyDir": {}}]},
        **options,
    )


def test_the_agent_validated_the_gpu_with_real_cuda(cluster):
    print("\n" + cluster.wait_reason("gpu", "Validated", "Passed")["message"])
    assert "gpuyard.io/simulated" not in cluster.labels("gpu")


def test_a_pod_adds_vectors_and_runs_nvidia_smi(cluster):
    script = "python3 -m gpuyard.host.cuda.vector_add && nvidia-smi -L && nvidia-smi"
    image = cluster.sandbox.images.gpuyard
    outcome, listed, *_ = run(cluster, pod("gpu", script, image=image)).splitlines()
    assert outcome == "passed"
    assert any(gpu["uuid"] in listed for gpu in cluster.report("gpu")["gpus"])


@pytest.mark.parametrize(
    ("name", "source"),
    [("torch", TORCH), ("triton", TRITON), ("jax", JAX)],
    ids=["torch", "triton", "jax"],
)
def test_frameworks_compute_as_a_plain_user_on_a_read_only_root(cluster, name, source):
    if not importlib.util.find_spec(name):
        pytest.skip(f"{name} is not installed")
    product = cluster.report("gpu")["gpus"][0]["product"]
    assert f"{product} {1023 * 1024}" in run(cluster, python_pod(source))


def test_a_pod_that_asks_for_no_gpu_sees_none(cluster):
    look = """
import ctypes, glob, os
try:
    library = ctypes.CDLL("libcuda.so.1")
except OSError:
    library = None
print(os.environ["NVIDIA_VISIBLE_DEVICES"], glob.glob("/dev/nvidia*"), library)
"""
    assert run(cluster, python_pod(look, gpus=0)) == "all [] None\n"


def test_inspect_agrees_with_nvidia_smi():
    query = ["--query-gpu=index,uuid,name,memory.total", "--format=csv,noheader,nounits"]
    smi = find_driver(Path("/")).others["/usr/bin/nvidia-smi"]
    theirs = subprocess.run([smi, *query], capture_output=True, text=True, check=True).stdout
    ours = [f"{g.index}, {g.uuid}, {g.product}, {g.memory_mib}" for g in inspect().gpus]
    assert ours == theirs.splitlines()
