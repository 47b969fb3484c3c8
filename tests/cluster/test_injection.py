"""What a container receives, through CDI and through plain mounts, on a real containerd."""

import json
import os
from pathlib import Path

import pytest

from gpuyard.sandbox import cache, images, libraries, programs
from gpuyard.sandbox.cluster import NodeSpec
from gpuyard.sandbox.programs import catalog, conda
from gpuyard.sandbox.simulator.machine import Driver
from tests.cluster.helpers import BINARIES, Cluster, eventually, pod
from tests.commands import as_json, findings

SYSROOT = "x86_64-conda-linux-gnu/sysroot/lib64"
# AlmaLinux 8's glibc: a real Red Hat loader, which looks in /usr/lib64 and nowhere else.
RED_HAT_GLIBC = catalog.Pin(
    name="sysroot_linux-64",
    version="2.28",
    build="h4ee821c_9",
    platform="noarch",
    size=24008591,
    sha256="c47299fe37aebb0fcf674b3be588e67e4afb86225be4b0d452c7eb75c086b851",
    files=(f"{SYSROOT}/ld-2.28.so", f"{SYSROOT}/libc-2.28.so"),
)
IMAGE_ENV = {"PATH": images.PATH, "LD_LIBRARY_PATH": "/opt/app", "NVIDIA_VISIBLE_DEVICES": "all"}
LOCKED_DOWN = {
    "runAsUser": 1000,
    "runAsNonRoot": True,
    "readOnlyRootFilesystem": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
}
FIND_LIBCUDA = "LD_PRELOAD=libcuda.so.1 /ld.so --list /libc.so"


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """Two images that differ in their loader, each with a CUDA image's environment."""
    fetched = cache.entry(
        "tests", "glibc-2.28", lambda into: conda.fetch([RED_HAT_GLIBC], into, lambda *_: None)
    )
    ours = {
        Path(at).name: file.resolve() for at, file in libraries.closure([Path("/bin/sh")]).items()
    }
    loaders = {
        "red-hat": [fetched / file for file in RED_HAT_GLIBC.files],
        "debian": [ours["ld-linux-x86-64.so.2"], ours["libc.so.6"]],
    }
    base = images.busybox_layer(programs.ensure(BINARIES)) | {
        "/etc/ld.so.cache": images.File(b"own")
    }
    path = tmp_path_factory.mktemp("images") / "styles.tar"
    images.write_archive(
        path,
        *(
            images.Image(
                f"test.local/{style}:1", [base | {"/ld.so": ld, "/libc.so": libc}], env=IMAGE_ENV
            )
            for style, (ld, libc) in loaders.items()
        ),
    )
    return path


@pytest.fixture(scope="module", params=["cdi", "mounts"])
def running(request, start_sandbox, archive):
    """The agent chooses where containerd has CDI on, and is asked for CDI where that is off."""
    cdi = request.param == "cdi"
    driver = Driver(root="/usr/local/nvidia" if cdi else "/")
    node = NodeSpec("gpu", "a100-40gb:2", cdi=cdi, driver=driver)
    with start_sandbox(node, install=False) as sandbox, Cluster(sandbox) as cluster:
        sandbox.load(archive)
        cluster.runtime_before = runtime(cluster)
        sandbox.install(injection="auto" if cdi else "cdi")
        cluster.wait_allocatable("gpu", 2)
        eventually(lambda: cluster.report("gpu").get("injection") == request.param)
        yield cluster


@pytest.fixture
def cluster(running):
    yield running
    running.clear()


def runtime(cluster):
    node = cluster.sandbox.node("gpu")
    files = {path: path.read_bytes() for path in (node.root / "etc").rglob("*") if path.is_file()}
    return node.run(["pidof", "containerd"]).stdout, files


def oci_spec(cluster, name):
    container = cluster.container(name)[0].removeprefix("containerd://")
    bundle = f"/run/containerd/io.containerd.runtime.v2.task/k8s.io/{container}"
    return json.loads(cluster.sandbox.node("gpu").run(["cat", f"{bundle}/config.json"]).stdout)


@pytest.mark.parametrize(
    ("style", "directory"), [("debian", "/usr/lib/x86_64-linux-gnu"), ("red-hat", "/usr/lib64")]
)
def test_the_images_own_loader_finds_the_driver_for_a_locked_down_user(cluster, style, directory):
    if style == "debian" and not Path("/etc/debian_version").exists():
        pytest.skip("the Debian-style image is made from this machine's loader")
    name = cluster.start(pod("gpu", image=f"test.local/{style}:1", securityContext=LOCKED_DOWN))
    assert f"libcuda.so.1 => {directory}/libcuda.so.1" in cluster.shell(name, FIND_LIBCUDA)
    assert cluster.shell(name, "nvidia-smi -L").count("GPU-") == 1
    assert cluster.shell(name, "cat /etc/ld.so.cache") == "own"
    environment = dict(line.split("=", 1) for line in cluster.shell(name, "env").splitlines())
    assert environment["LD_LIBRARY_PATH"] == "/opt/app"
    assert environment["NVIDIA_VISIBLE_DEVICES"] == "void"
    cluster.shell(name, f"test -e {environment['TRITON_LIBCUDA_PATH']}/libcuda.so")


@pytest.mark.parametrize("limits", [{}, {"nvidia.com/gpu": "0"}])
def test_a_pod_that_asks_for_no_gpu_gets_nothing_whatever_its_image_says(cluster, limits):
    script = f"echo $NVIDIA_VISIBLE_DEVICES; ls /dev /usr/bin; {FIND_LIBCUDA} 2>&1"
    manifest = pod(
        "gpu", script, gpus=0, image="test.local/red-hat:1", resources={"limits": limits}
    )
    asked, *seen = cluster.run(manifest).splitlines()
    assert asked == "all"
    assert not [line for line in seen if "nvidia" in line]
    assert "cannot be preloaded" in "".join(seen)


def test_a_container_cannot_change_the_nodes_driver(cluster):
    said = cluster.run(pod("gpu", "echo >> /usr/lib64/libcuda.so.1 || echo refused"))
    assert "Read-only file system" in said


def test_devices_are_declared_to_the_runtime_and_linked_for_systemd(cluster):
    """systemd keeps a device across a reload only if the runtime's spec and /dev/char have it."""
    spec = oci_spec(cluster, cluster.start(pod("gpu")))
    devices = {each["path"]: (each["major"], each["minor"]) for each in spec["linux"]["devices"]}
    allowed = {
        (r.get("major"), r.get("minor"))
        for r in spec["linux"]["resources"]["devices"]
        if r["allow"]
    }
    assert len(devices) == 4
    assert {"/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"} < devices.keys()
    assert set(devices.values()) <= allowed
    dev = cluster.sandbox.node("gpu").root / "dev"
    for path, (major, minor) in devices.items():
        link = dev / f"char/{major}:{minor}"
        assert (link.resolve().name, link.stat().st_rdev) == (
            Path(path).name,
            os.makedev(major, minor),
        )
    assert not spec.get("hooks")


def test_the_runtime_is_neither_edited_nor_restarted(cluster):
    cluster.run(pod("gpu", "nvidia-smi -L"))
    assert runtime(cluster) == cluster.runtime_before


def test_the_runtimes_config_is_reported_and_an_edit_counts_only_after_a_restart(cluster):
    node, mode = cluster.sandbox.node("gpu"), cluster.report("gpu")["injection"]

    def doctor():
        _, report = as_json("doctor", sandbox=cluster.sandbox)
        return {reason for reason in findings(report) if reason.startswith("Cdi")}

    def becomes(cdi, injection):
        eventually(lambda: cluster.report("gpu")["host"]["runtime"]["cdi"] == cdi)
        assert cluster.report("gpu")["injection"] == injection
        assert cluster.run(pod("gpu", "nvidia-smi -L")).count("GPU-") == 1

    reported = cluster.report("gpu")["host"]["runtime"]
    assert (reported["handlers"], reported["defaultHandler"]) == (["runc"], "runc")
    assert doctor() == (set() if mode == "cdi" else {"CdiOff"})
    if mode == "cdi":
        return
    config = node.root / "etc/containerd/config.toml"
    before = config.read_text()
    try:
        config.write_text(before.replace("enable_cdi = false", "enable_cdi = true"))
        becomes("awaiting-restart", "mounts")
        node.restart("containerd")
        becomes("on", "cdi")
    finally:
        config.write_text(before)
        node.restart("containerd")
        cluster.runtime_before = runtime(cluster)
    becomes("off", "mounts")


def test_a_container_restarts_with_its_gpu_while_no_agent_runs(cluster):
    always = {"restartPolicy": "Always"}
    name = cluster.start(pod("gpu", spec=always))
    held = cluster.shell(name, "nvidia-smi -L")
    cluster.sandbox.kubectl("-n", "gpuyard-system", "delete", "daemonset", "gpuyard-agent")
    eventually(lambda: cluster.agent("gpu") is None)
    assert cluster.allocatable("gpu") == 0

    cluster.sandbox.kubectl("exec", name, "--", "kill", "1", check=False)

    eventually(lambda: (now := cluster.container(name))[2] and "running" in now[1])
    assert cluster.shell(name, "nvidia-smi -L") == held
