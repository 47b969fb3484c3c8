"""Real work on this machine's real GPU. Run with `-s` to see what the pods print."""

import importlib.util
import json
import shutil
import subprocess
from pathlib import Path

import pytest

from gpuyard.api import names
from gpuyard.hook import forward_compatibility
from gpuyard.hook.container_root import ContainerRoot
from gpuyard.host.driver import find_driver
from gpuyard.host.inspection import inspect
from gpuyard.model.activity import ACTIVITY_PATH
from gpuyard.sandbox import images
from gpuyard.sandbox.cluster import NodeSpec
from tests.cluster.examples import workload
from tests.cluster.helpers import Cluster, eventually, pod
from tests.cluster.loaders import CUDA_SEARCH_PATH
from tests.cluster.real import (
    IMAGE,
    IMAGE_ENV,
    JAX,
    PYTHON,
    TORCH,
    frameworks_layer,
    needs_gpu,
    python_pod,
)
from tests.cuda_images import COMPAT, LDCONFIG, build_cache
from tests.exposition import proxy_path

pytestmark = [needs_gpu, pytest.mark.timeout(600)]

COMPAT_IMAGE = "test.local/compat-in-cache:1"
needs_compat = pytest.mark.skipif(not Path(COMPAT).is_dir(), reason=f"needs {COMPAT}")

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
HALF_BUSY = """
import time, torch
a = torch.randn(8192, 8192, device="cuda", dtype=torch.float16)
while True:
    began = time.monotonic()
    for _ in range(50):
        a @ a
    torch.cuda.synchronize()
    time.sleep(time.monotonic() - began)
"""
LIBCUDA = """
import ctypes, ctypes.util
print(ctypes.CDLL("libcuda.so.1").cuInit(0), ctypes.util.find_library("cuda"))
"""
VULKAN = """
from ctypes import *
vulkan = CDLL("libvulkan.so.1")
instance, count, devices = c_void_p(), c_uint32(16), (c_void_p * 16)()
create_info = create_string_buffer(b"\\1", 64)
assert vulkan.vkCreateInstance(create_info, None, byref(instance)) == 0
assert vulkan.vkEnumeratePhysicalDevices(instance, byref(count), devices) == 0
for device in devices[: count.value]:
    properties = create_string_buffer(4096)
    vulkan.vkGetPhysicalDeviceProperties(c_void_p(device), properties)
    print("vulkan", string_at(addressof(properties) + 20).decode())
"""
EGL = """
from ctypes import *
egl = CDLL("libEGL.so.1")
egl.eglGetProcAddress.restype = c_void_p

def function(name, result, *arguments):
    return CFUNCTYPE(result, *arguments)(egl.eglGetProcAddress(name.encode()))

PLATFORM_DEVICE, OPENGL_API, RENDERER = 0x313F, 0x30A2, 0x1F01
count, devices = c_int(), (c_void_p * 16)()
assert function("eglQueryDevicesEXT", c_int, c_int, c_void_p, c_void_p)(16, devices, byref(count))
get_display = function("eglGetPlatformDisplayEXT", c_void_p, c_int, c_void_p, c_void_p)
egl.eglCreateContext.restype = c_void_p
for device in devices[: count.value]:
    display = c_void_p(get_display(PLATFORM_DEVICE, device, None))
    assert egl.eglInitialize(display, None, None) and egl.eglBindAPI(OPENGL_API)
    context = c_void_p(egl.eglCreateContext(display, None, None, None))
    assert egl.eglMakeCurrent(display, None, None, context)
    print("egl", function("glGetString", c_char_p, c_int)(RENDERER).decode())
"""


@pytest.fixture(scope="module")
def compat_root(tmp_path_factory):
    """The machine's compat folder, with the cache that `ldconfig` makes of it, as vLLM's has."""
    root = tmp_path_factory.mktemp("compat")
    if Path(COMPAT).is_dir():
        shutil.copytree(COMPAT, root / COMPAT.lstrip("/"), symlinks=True)
        build_cache(root, COMPAT)
    return root


@pytest.fixture(scope="module")
def archive(tmp_path_factory, compat_root):
    path = tmp_path_factory.mktemp("images") / "frameworks.tar"
    images.write_layer(lower := path.with_name("layer.tar"), frameworks_layer())
    compat = {f"/{it.name}": it for it in compat_root.iterdir()} | {"/sbin/ldconfig": ldconfig()}
    images.write_archive(
        path,
        images.Image(IMAGE, [lower], env=IMAGE_ENV),
        images.Image(COMPAT_IMAGE, [lower, compat], env=IMAGE_ENV),
    )
    return path


def ldconfig():
    """The program itself. Ubuntu's `ldconfig` is a script around it."""
    real = Path(f"{LDCONFIG}.real")
    return real if real.exists() else Path(LDCONFIG)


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


def test_the_example_job_trains_its_model(cluster):
    pytest.importorskip("torch")
    _, container = workload("pytorch-job")
    assert "loss 0.0000 on " in run(cluster, python_pod(container["args"][0]))


def test_a_pod_that_works_half_of_the_time_is_counted_as_half_busy(cluster):
    pytest.importorskip("torch")
    if cluster.report("gpu")["injection"] != "cdi":
        pytest.skip("the injection mode makes no difference")
    name = cluster.start(python_pod(HALF_BUSY))
    uid = cluster.pod(name)["metadata"]["uid"]
    path = proxy_path(cluster.agent("gpu"), names.AGENT_PORT).replace("/metrics", ACTIVITY_PATH)

    def counted(more_than):
        pods = json.loads(cluster.sandbox.kubectl("get", "--raw", path).stdout)
        assert pods.get(uid, {}).get("measuredSeconds", 0) > more_than, pods
        return pods[uid]["measuredSeconds"], pods[uid].get("busySeconds", 0)

    # The first reading includes PyTorch's start.
    measured, busy = eventually(lambda: counted(8), every=1)
    then_measured, then_busy = eventually(lambda: counted(measured + 5), every=1)
    cluster.delete(name)
    print(f"\nbusy: {(share := (then_busy - busy) / (then_measured - measured)):.1%}")
    assert share == pytest.approx(0.5, abs=0.05)


@needs_compat
def test_pytorch_computes_in_an_image_with_a_compat_library_in_its_cache(cluster):
    if not importlib.util.find_spec("torch"):
        pytest.skip("torch is not installed")
    report = cluster.report("gpu")
    with_hook = report["injection"] == "cdi"
    # The hook needs no help from the image. Mounts alone need the search path of CUDA images.
    manifest = python_pod(LIBCUDA + TORCH, COMPAT_IMAGE, None if with_hook else CUDA_SEARCH_PATH)
    initialized, computed = run(cluster, manifest).splitlines()
    assert initialized == "0 libcuda.so.1"
    assert computed.endswith(f"{report['gpus'][0]['product']} {1023 * 1024}")
    root = ContainerRoot("/")
    too_old = not forward_compatibility.usable_libraries(root, report["driver"]["version"])
    if too_old and not with_hook:
        assert run(cluster, python_pod(LIBCUDA, COMPAT_IMAGE)).startswith("803 ")


@needs_compat
def test_the_branches_in_a_real_compat_librarys_note_are_read(compat_root):
    root = ContainerRoot(str(compat_root))
    branches = [
        n for n in range(400, 700) if forward_compatibility.usable_libraries(root, f"{n}.1")
    ]
    print(f"\n{COMPAT} supports {branches}")
    # A library whose note was missed would be taken for every lower branch.
    assert 0 < len(branches) < 10


@pytest.mark.parametrize(
    ("loader", "source"), [("vulkan", VULKAN), ("EGL", EGL)], ids=["vulkan", "egl"]
)
def test_graphics_find_the_card(cluster, loader, source):
    if not list(Path("/usr/lib").glob(f"*/lib{loader}.so.1")):
        pytest.skip(f"the machine has no lib{loader}.so.1 to put in the image")
    (found,) = run(cluster, python_pod(source)).splitlines()
    assert cluster.report("gpu")["gpus"][0]["product"] in found


def test_the_hook_keeps_the_libraries_from_making_device_nodes(cluster):
    if cluster.report("gpu")["injection"] != "cdi":
        pytest.skip("only CDI has the hook")
    file = "/proc/driver/nvidia/params"
    printed = run(cluster, pod("gpu", f"grep ModifyDeviceFiles {file}; echo > {file} || true"))
    assert "ModifyDeviceFiles: 0" in printed
    assert "Read-only file system" in printed or "ModifyDeviceFiles: 0" in Path(file).read_text()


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
