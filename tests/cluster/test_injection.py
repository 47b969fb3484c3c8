"""What a container receives, through CDI and through plain mounts, on a real containerd.

Every other cluster test uses CDI, so only `make test-all` repeats these under it.
"""

import contextlib
import json
import os
import socket
from pathlib import Path

import pytest

from gpuyard.kube import kinds
from gpuyard.sandbox import images, programs
from gpuyard.sandbox.cluster import NodeSpec
from gpuyard.sandbox.simulator.machine import Driver
from tests.cluster import loaders
from tests.cluster.helpers import BINARIES, Cluster, eventually, pod
from tests.cluster.loaders import FIND_LIBCUDA, LOCKED_DOWN
from tests.commands import as_json, findings

IMAGE_ENV = {"PATH": images.PATH, "LD_LIBRARY_PATH": "/opt/app", "NVIDIA_VISIBLE_DEVICES": "all"}


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """Two images that differ in their loader, and a CUDA image with an old libcuda in its cache."""
    base, red_hat = images.busybox_layer(programs.ensure(BINARIES)), loaders.red_hat_loader()
    path = tmp_path_factory.mktemp("images") / "styles.tar"
    images.write_archive(
        path,
        images.Image("test.local/red-hat:1", [base, red_hat], env=IMAGE_ENV),
        images.Image("test.local/debian:1", [base, loaders.own_loader()], env=IMAGE_ENV),
        images.Image(
            "test.local/cuda:1",
            [base, red_hat, loaders.compat_in_cache("580.95.05")],
            env=IMAGE_ENV | {"LD_LIBRARY_PATH": loaders.CUDA_SEARCH_PATH},
        ),
    )
    return path


@pytest.fixture(scope="module", params=[pytest.param("cdi", marks=pytest.mark.slow), "mounts"])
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
    if cluster.report("gpu")["injection"] == "cdi":
        directory = "/usr/lib64"  # The hook's cache names this one for every loader.
    name = cluster.start(pod("gpu", image=f"test.local/{style}:1", securityContext=LOCKED_DOWN))
    assert f"libcuda.so.1 => {directory}/libcuda.so.1" in cluster.shell(name, FIND_LIBCUDA)
    assert cluster.shell(name, "nvidia-smi -L").count("GPU-") == 1
    environment = dict(line.split("=", 1) for line in cluster.shell(name, "env").splitlines())
    assert environment["LD_LIBRARY_PATH"] == "/opt/app"
    assert environment["NVIDIA_VISIBLE_DEVICES"] == "void"
    cluster.shell(name, f"test -e {environment['TRITON_LIBCUDA_PATH']}/libcuda.so")


def test_the_driver_wins_over_an_older_libcuda_in_a_cuda_images_cache(cluster):
    manifest = pod("gpu", FIND_LIBCUDA, image="test.local/cuda:1", securityContext=LOCKED_DOWN)
    by_mode = {"cdi": "/usr/lib64", "mounts": "/usr/local/nvidia/lib64"}
    directory = by_mode[cluster.report("gpu")["injection"]]
    assert f"libcuda.so.1 => {directory}/libcuda.so.1" in cluster.run(manifest)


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


def test_a_locked_down_user_gets_what_graphics_need(cluster):
    node = cluster.sandbox.node("gpu")
    node.machine.load_module("nvidia_drm")
    try:
        node.restart("agent")
        cluster.wait_allocatable("gpu", 2)
        name = cluster.start(pod("gpu", securityContext=LOCKED_DOWN))
        listed = cluster.shell(name, "find /dev/dri /dev/nvidia-modeset -type c -perm 666").split()
        names = (Path(each).name.rpartition("-")[2].strip("0123456789") for each in listed)
        assert sorted(names) == ["card", "card", "modeset", "render", "renderD"]
        assert (node.root / "dev/dri/card0").stat().st_mode & 0o777 == 0o660
        for file in (
            "/etc/vulkan/icd.d/nvidia_icd.json",
            "/usr/share/egl/egl_external_platform.d/15_nvidia_gbm.json",
            "/usr/lib64/libnvidia-egl-gbm.so.1",
            "/usr/lib64/gbm/nvidia-drm_gbm.so",
            "/usr/lib64/libGLX_indirect.so.0",
            "/usr/lib64/libnvidia-opticalflow.so",
            "/usr/lib/xorg/modules/drivers/nvidia_drv.so",
            "/usr/lib/xorg/modules/extensions/libglxserver_nvidia.so",
        ):
            cluster.shell(name, f"test -s {file}")
    finally:
        node.machine.unload_module("nvidia_drm")
        (node.root / "dev/nvidia-modeset").unlink(missing_ok=True)
        node.restart("agent")
        cluster.wait_allocatable("gpu", 2)


def test_a_policy_grants_extra_devices_and_a_daemons_socket_may_go(cluster):
    node = cluster.sandbox.node("gpu")
    folder = node.root / "run/nvidia-persistenced"
    look = "find /dev /var/run/ -name gdrdrv -type c -o -name socket -type s; true"

    def given(**extra):
        cluster.set_policy(extraDevices=extra)
        generation = cluster.get(kinds.GPU_POLICY, "test")["metadata"]["generation"]
        eventually(lambda: cluster.report("gpu").get("policy", {}).get("generation") == generation)
        return set(cluster.run(pod("gpu", look)).split())

    node.machine.load_module("gdrdrv")
    folder.mkdir()
    shared = "/var/run/nvidia-persistenced/socket"
    try:
        with socket.socket(socket.AF_UNIX) as daemon, contextlib.chdir(folder):
            daemon.bind("socket")
        assert given(gds=True, imexChannels=[0]) == {shared}
        assert given(gdrcopy=True) == {shared, "/dev/gdrdrv"}
        (folder / "socket").unlink()
        folder.rmdir()
        assert cluster.run(pod("gpu", "nvidia-smi -L")).count("GPU-") == 1
        assert not folder.exists()
        assert given(gdrcopy=False) == set()
    finally:
        cluster.api("delete", kinds.GPU_POLICY, "test")
        node.machine.unload_module("gdrdrv")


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


@pytest.fixture
def reinstalled_afterwards(cluster):
    injection = cluster.report("gpu")["requestedInjection"]
    yield
    cluster.sandbox.install(injection=injection)
    cluster.wait_allocatable("gpu", 2)


def test_a_container_restarts_with_its_gpu_while_no_agent_runs(cluster, reinstalled_afterwards):
    always = {"restartPolicy": "Always"}
    name = cluster.start(pod("gpu", image="test.local/cuda:1", spec=always))
    look = f"nvidia-smi -L; {FIND_LIBCUDA} | grep -o '/.*/libcuda.so.1'"
    held = cluster.shell(name, look)
    cluster.sandbox.kubectl("-n", "gpuyard-system", "delete", "daemonset", "gpuyard-agent")
    eventually(lambda: cluster.agent("gpu") is None)
    assert cluster.allocatable("gpu") == 0

    cluster.sandbox.kubectl("exec", name, "--", "kill", "1", check=False)

    eventually(lambda: (now := cluster.container(name))[2] and "running" in now[1])
    assert cluster.shell(name, look) == held
