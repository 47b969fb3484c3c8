"""The bundled hook, run as a runtime runs it: in the image's root, with the state on its input."""

import json
import os
import platform
import subprocess

import pytest

from gpuyard.hook import arguments, ldcache
from gpuyard.host import hook_bundle
from tests.cuda_images import COMPAT, LDCONFIG, build_cache, compat_folder, library, listed
from tests.cuda_images import write_files as write

pytestmark = [pytest.mark.integration, pytest.mark.skipif(not LDCONFIG, reason="needs glibc")]

VERSION = "580.178.04"
NAMES = ["libcuda.so", "libcuda.so.1", f"libcuda.so.{VERSION}", f"libnvidia-tls.so.{VERSION}"]
DRIVER = {name: f"/usr/lib64/{name}" for name in NAMES if name != f"libcuda.so.{VERSION}"}
MUSL = f"ld-musl-{platform.machine()}"


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    directory = tmp_path_factory.mktemp("hook") / "bundle"
    hook_bundle.write(hook_bundle.sources(), directory)
    return hook_bundle.command(str(directory))


@pytest.fixture
def root(tmp_path):
    (tmp_path / "rootfs").mkdir()
    return tmp_path / "rootfs"


@pytest.fixture
def run(command, root):
    def run(*, allow_compat=True, devices=(), state=None):
        linux = {"devices": [{"path": path} for path in devices]}
        config = {"root": {"path": "rootfs"}, "linux": linux}
        (root.parent / "config.json").write_text(json.dumps(config))
        return subprocess.run(
            [*command, *arguments(VERSION, "/usr/lib64", NAMES, allow_compat=allow_compat)],
            input=state or json.dumps({"bundle": str(root.parent)}),
            env=hook_bundle.ENVIRONMENT,
            cwd=root,
            umask=0o077,
            check=True,
            capture_output=True,
            text=True,
        ).stderr

    return run


def cached(root, path="etc/ld.so.cache"):
    return {name: path for name, _, path in listed(root / path)}


def test_the_bundle_loads_no_file_outside_itself(command):
    maps = subprocess.check_output(
        [*command[:-1], "import gpuyard.hook.main; print(open('/proc/self/maps').read())"],
        env=hook_bundle.ENVIRONMENT,
        text=True,
    )
    files = {line.split()[-1] for line in maps.splitlines() if " /" in line}
    assert any("_ctypes" in file or "ffi" in file for file in files)
    assert [it for it in files if not it.startswith(command[0].removesuffix("bin/ld.so"))] == []


def test_an_image_with_no_etc_gets_a_cache_that_any_user_can_read(run, root):
    assert run() == ""
    assert cached(root) == DRIVER
    modes = [(root / path).stat().st_mode & 0o777 for path in ("etc", "etc/ld.so.cache")]
    assert modes == [0o755, 0o644]


@pytest.mark.parametrize(
    ("compat", "allowed", "folder"),
    [
        ("580.95.05", True, "/usr/lib64"),
        ("590.48.01", True, COMPAT),
        ("590.48.01", False, "/usr/lib64"),
    ],
)
def test_the_driver_or_a_newer_compat_library_wins_over_the_images_cache(
    run, root, compat, allowed, folder
):
    write(root, compat_folder(compat, [580]) | {"/app/libown.so.1": library("libown.so.1")})
    build_cache(root, COMPAT, "/app")
    assert run(allow_compat=allowed) == ""
    libcuda = [path for name, _, path in listed(root / "etc/ld.so.cache") if name == "libcuda.so.1"]
    assert libcuda == [f"{folder}/libcuda.so.1"]
    assert cached(root)["libown.so.1"] == "/app/libown.so.1"
    configured = [file.read_text() for file in root.glob("etc/ld.so.conf.d/00-*.conf")]
    assert configured == ([f"{COMPAT}\n"] if folder == COMPAT else [])


@pytest.mark.parametrize("link", ["/etc", "/etc/ld.so.cache", "/etc/ld.so.conf.d", "/etc/nvidia"])
@pytest.mark.parametrize("way", ["{}", "../" * 20 + "{}", "/proc/1/root{}"])
def test_no_link_leads_the_hook_out_of_the_root(run, root, tmp_path, link, way):
    outside = write(tmp_path / "outside", {"/app/libsecret.so.1": library("libsecret.so.1")})
    build_cache(outside, "/app")
    before = {path: path.is_file() and path.read_bytes() for path in outside.rglob("*")}
    target = outside / ("etc/ld.so.cache" if link.endswith("cache") else "etc")
    write(root, compat_folder("590.48.01") | {link: way.format(target)})

    assert run(devices=["/dev/nvidia0"]) == ""

    assert {path: path.is_file() and path.read_bytes() for path in outside.rglob("*")} == before
    (cache,) = root.rglob("ld.so.cache")
    assert "libcuda.so.1" in cached(root, cache)
    assert "libsecret.so.1" not in cached(root, cache)


def test_a_compat_folder_outside_the_root_is_not_seen(run, root, tmp_path):
    outside = write(tmp_path / "outside", compat_folder("590.48.01"))
    write(root, {COMPAT: f"{outside}{COMPAT}"})
    run()
    assert cached(root) == DRIVER


def test_links_within_the_image_are_followed_as_the_container_would(run, root):
    files = compat_folder("590.48.01")
    write(root, {name.replace("/cuda/", "/cuda-13.1/"): it for name, it in files.items()})
    links = {"/usr/local/cuda": "/etc/alternatives/cuda"}
    write(root, links | {"/etc/alternatives/cuda": "../../usr/local/cuda-13.1"})
    run()
    assert cached(root)["libcuda.so.1"] == f"{COMPAT}/libcuda.so.1"


@pytest.mark.parametrize(
    "make", [os.mkfifo, lambda path: path.symlink_to(path.name), lambda path: path.write_text("?")]
)
def test_a_cache_that_no_loader_could_read_is_replaced(run, root, make):
    (root / "etc").mkdir()
    make(root / "etc/ld.so.cache")
    run()
    assert cached(root) == DRIVER


def test_a_huge_cache_is_left_to_the_loader(run, root):
    cache = write(root, {ldcache.PATH: b""}) / "etc/ld.so.cache"
    os.truncate(cache, 1 << 40)
    assert "too large" in run()
    assert cache.stat().st_size == 1 << 40


def test_modules_and_libraries_in_the_images_root_are_not_loaded(run, root):
    mark = b"open('ran', 'w')"
    write(root, {"/json.py": mark, "/gpuyard/__init__.py": mark, "/libc.so.6": b"broken"})
    assert run() == ""
    assert cached(root) == DRIVER
    assert not (root / "ran").exists()


def test_errors_are_printed_and_the_status_is_still_zero(run, root):
    assert "JSONDecodeError" in run(state="no state")
    write(root, {"/etc": b"a file"})
    assert "NotADirectoryError" in run()


@pytest.mark.parametrize(
    ("own", "first"), [(None, "/lib:/usr/local/lib:/usr/lib"), (b"/opt/lib\n", "/opt/lib")]
)
def test_musls_loader_searches_the_driver_after_its_own_folders(run, root, own, first):
    write(root, {f"/lib/{MUSL}.so.1": b""} | ({f"/etc/{MUSL}.path": own} if own else {}))
    run()
    assert (root / f"etc/{MUSL}.path").read_text().split() == [first, "/usr/lib64"]


def test_egl_and_vulkan_are_limited_to_the_containers_gpus(run, root):
    run(devices=["/dev/nvidiactl", "/dev/nvidia1", "/dev/nvidia4", "/dev/nvidia-caps/nvidia-cap3"])
    (profile,) = root.glob("etc/nvidia/nvidia-application-profiles-rc.d/*")
    (rule,) = json.loads(profile.read_text())["rules"]
    assert rule == {"pattern": [], "profile": ["EGLVisibleDGPUDevices", 0b10010]}
