"""Finding the driver's files in the layouts of real systems."""

import platform

import pytest

from gpuyard.host.driver import find_driver
from tests.unit.host.test_files import LIB, build, library

VERSION, ARCH = "580.95.05", platform.machine()
STORE = "nix/store/0f-nvidia-x11"
SYS_ROOT = f"{ARCH}-bottlerocket-linux-gnu/sys-root/usr"
ICD = "vulkan/icd.d/nvidia_icd.json"


def driver(folder, version=VERSION):
    names = ("cuda", "GLX_nvidia", "nvidia-allocator", "nvidia-opticalflow")
    files = {f"{folder}/lib{name}.so.{version}": "" for name in names}
    glx = {f"{folder}/libGLX_nvidia.so.0": f"-> libGLX_nvidia.so.{version}"}
    return library(folder, version) | files | glx


def some_links(root):
    """Some machines link a few of the driver's libraries into /usr/lib, and not the rest."""
    return {"usr/lib/libnvidia-ml.so.1": f"-> /{root}/lib64/libnvidia-ml.so.1"}


NIX_LINKS = {"run/opengl-driver": "-> /nix/store/1e-graphics"} | {
    name.replace(STORE, "nix/store/1e-graphics"): f"-> /{name}" for name in driver(f"{STORE}/lib")
}
LOADER_CONFIG = {
    "etc/ld.so.conf": "include ld.so.conf.d/*.conf ld.so.conf\n",
    "etc/ld.so.conf.d/a.conf": "# /nowhere\n/opt/gpu/lib32\n/opt/gpu/lib/nvidia/  # ours\n",
    f"opt/gpu/lib32/libnvidia-ml.so.{VERSION}": "\x7fELF\x01",
    "opt/gpu/lib32/libnvidia-ml.so.1": f"-> libnvidia-ml.so.{VERSION}",
}
# The libraries' folder, that of the programs, and what else the system has.
LAYOUTS = {
    "ubuntu": (LIB, "usr/bin", {}),
    "rhel": ("usr/lib64", "usr/bin", {f"usr/lib/libnvidia-tls.so.{VERSION}": "\x7fELF\x01"}),
    "arch": ("usr/lib", "usr/bin", {}),
    "bottlerocket": (
        f"{SYS_ROOT}/lib/nvidia/tesla",
        f"{SYS_ROOT}/libexec/nvidia/tesla/bin",
        {"usr": f"-> {SYS_ROOT}"},
    ),
    "talos": ("usr/local/lib", "usr/local/bin", {}),
    "talos-glibc": ("usr/local/glibc/usr/lib", "usr/local/bin", {}),
    "nixos": (
        f"{STORE}/lib",
        f"{STORE}/bin",
        NIX_LINKS | {"run/current-system/sw/bin/nvidia-smi": f"-> /{STORE}/bin/nvidia-smi"},
    ),
    "gke": ("home/kubernetes/bin/nvidia/lib64", "home/kubernetes/bin/nvidia/bin", {}),
    "old-aks": ("usr/bin/lib64/lib64", "usr/bin", {}),
    "ld.so.conf": ("opt/gpu/lib/nvidia", "opt/gpu/bin", LOADER_CONFIG),
    "some-links": (
        "usr/local/nvidia/lib64",
        "usr/local/nvidia/bin",
        some_links("usr/local/nvidia"),
    ),
    "only-links": ("opt/gpu/lib64", "usr/bin", some_links("opt/gpu")),
}


@pytest.mark.parametrize("named", [False, True], ids=["searched", "driver-root"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_driver_is_found(tmp_path, layout, named):
    libraries, programs, rest = LAYOUTS[layout]
    build(tmp_path, driver(libraries) | {f"{programs}/nvidia-smi": ""} | rest)
    found = find_driver(tmp_path, f"/{libraries}" if named else None)
    assert found.version == VERSION
    assert set(found.libraries.values()) == {
        f"/{name}" for name in driver(libraries) if name.endswith(VERSION)
    }
    assert found.libraries["libcuda.so"] == f"/{libraries}/libcuda.so.{VERSION}"
    assert found.others["/usr/bin/nvidia-smi"] == f"/{programs}/nvidia-smi"


@pytest.mark.parametrize("root", ["usr/local/nvidia", "run/nvidia/driver"])
def test_the_programs_of_another_driver_are_not_taken(tmp_path, root):
    files = driver(LIB, "570.1.02") | {"usr/bin/nvidia-smi": ""} | driver(f"{root}/lib64")
    build(tmp_path, files)
    assert "/usr/bin/nvidia-smi" not in find_driver(tmp_path, f"/{root}").others


@pytest.mark.parametrize(
    ("layout", "file", "in_container"),
    [
        ("rhel", f"usr/share/vulkan/icd.d/nvidia_icd.{ARCH}.json", "/etc/vulkan/icd.d"),
        ("rhel", "usr/share/vulkan/icd.d/nvidia_icd.i686.json", None),
        ("gke", f"home/kubernetes/bin/nvidia/{ICD}", "/etc/vulkan/icd.d"),
        ("ubuntu", f"usr/local/share/{ICD}", "/etc/vulkan/icd.d"),
        ("talos", f"etc/{ICD}", "/etc/vulkan/icd.d"),
        (
            "ubuntu",
            "usr/share/egl/egl_external_platform.d/20_nvidia_xlib.json",
            "/usr/share/egl/egl_external_platform.d",
        ),
        ("ubuntu", "usr/share/X11/xorg.conf.d/10-nvidia.conf", "/usr/share/X11/xorg.conf.d"),
        ("ubuntu", f"{LIB}/nvidia/xorg/nvidia_drv.so", "/usr/lib/xorg/modules/drivers"),
        ("rhel", "usr/lib64/xorg/modules/drivers/nvidia_drv.so", "/usr/lib/xorg/modules/drivers"),
        (
            "rhel",
            f"usr/lib64/xorg/modules/extensions/libglxserver_nvidia.so.{VERSION}",
            "/usr/lib64/xorg/modules/extensions",
        ),
        ("gke", "home/kubernetes/bin/nvidia/lib64/nvoptix.bin", "/usr/share/nvidia"),
    ],
)
def test_graphics_files_go_where_a_containers_loaders_look(tmp_path, layout, file, in_container):
    build(tmp_path, driver(LAYOUTS[layout][0]) | {file: "{}"})
    others = find_driver(tmp_path).others
    if in_container:
        assert others[f"{in_container}/{file.rpartition('/')[2]}"] == f"/{file}"
    else:
        assert f"/{file}" not in others.values()


def test_libraries_are_also_at_the_paths_by_which_they_are_loaded(tmp_path):
    root, named = "home/kubernetes/bin/nvidia", "/usr/local/nvidia/lib64/libGLX_nvidia.so.0"
    manifest = f'{{"ICD": {{"library_path" : "{named}"}}}}'
    indirect = {f"{root}/lib64/libGLX_indirect.so.0": f"-> libGLX_nvidia.so.{VERSION}"}
    build(tmp_path, driver(f"{root}/lib64") | {f"{root}/{ICD}": manifest} | indirect)
    found = find_driver(tmp_path)
    glx, allocator = (
        f"/{root}/lib64/lib{n}.so.{VERSION}" for n in ("GLX_nvidia", "nvidia-allocator")
    )
    assert found.others == {
        f"/etc/{ICD}": f"/{root}/{ICD}",
        named: glx,
        "/usr/lib64/libGLX_indirect.so.0": glx,
        "/usr/lib64/gbm/nvidia-drm_gbm.so": allocator,
        f"/{LIB}/gbm/nvidia-drm_gbm.so": allocator,
    }
    # It would be mounted in Debian's folder too, through an image's link, over Mesa's library.
    assert "libGLX_indirect.so.0" not in found.libraries
