"""Reading a machine's files: links, the driver, and the features of the rest."""

import os
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuyard.host.driver import find_driver, kernel_module
from gpuyard.host.features import PREFIX, feature_labels, host_status
from gpuyard.host.root import Root
from gpuyard.install import agent_labels

LIB = f"usr/lib/{os.uname().machine}-linux-gnu"


def build(path, files):
    """A value that starts with `-> ` is a link."""
    for name, content in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        if content.startswith("-> "):
            (path / name).symlink_to(content[3:])
        else:
            (path / name).write_text(content)
    return Root(path)


def library(directory, version):
    return {
        f"{directory}/libnvidia-ml.so.{version}": "",
        f"{directory}/libnvidia-ml.so.1": f"-> libnvidia-ml.so.{version}",
    }


@given(st.lists(st.sampled_from(["up", "top", "loop", "dir", "..", ".", ""]), max_size=8))
def test_no_chain_of_links_leads_out_of_the_root(tmp_path_factory, parts):
    path = tmp_path_factory.mktemp("root")
    links = {"dir/up": "-> ../../..", "dir/top": "-> /", "top": "-> /dir", "loop": "-> /loop"}
    located = build(path, links).locate("/" + "/".join(parts))
    assert os.path.commonpath([os.path.realpath(located), path]) == str(path)


def test_debians_alternatives_are_followed_and_leftovers_are_not_taken(tmp_path):
    current = f"{LIB}/nvidia/current"
    build(
        tmp_path,
        {
            **library(current, "550.163.01"),
            "etc/alternatives/ml": f"-> /{current}/libnvidia-ml.so.1",
            f"{LIB}/libnvidia-ml.so.1": "-> /etc/alternatives/ml",
            f"{LIB}/libnvidia-glcore.so.550.163.01": "",
            f"{LIB}/libnvidia-glcore.so.535.1.01": "",
            f"{LIB}/libnvidia-container.so.1": "",
            f"{LIB}/libcuda.so.550.163.01/made-by-a-runtime": "",
            f"{LIB}/libcudart.so.12": "",
        },
    )
    assert find_driver(tmp_path).libraries == {
        "libnvidia-ml.so.1": f"/{current}/libnvidia-ml.so.550.163.01",
        "libnvidia-ml.so.550.163.01": f"/{current}/libnvidia-ml.so.550.163.01",
        "libnvidia-glcore.so.550.163.01": f"/{LIB}/libnvidia-glcore.so.550.163.01",
    }


def test_of_two_drivers_the_one_that_matches_the_module_is_used(tmp_path):
    banner = "NVRM version: NVIDIA UNIX x86_64 Kernel Module  580.95.05  Tue Sep 23 2025"
    files = library(LIB, "570.1.02") | library("run/nvidia/driver/usr/lib64", "580.95.05")
    build(tmp_path, files | {"proc/driver/nvidia/version": banner})
    assert find_driver(tmp_path).root == "/run/nvidia/driver"
    assert find_driver(tmp_path, "/").version == "570.1.02"


@pytest.mark.parametrize(
    ("banner", "version", "is_open"),
    [
        ("UNIX Open Kernel Module for x86_64  580.178.04  Release Build", "580.178.04", True),
        (
            "UNIX aarch64 Kernel Module  550.90  Wed Jun 5\nGCC version:  gcc 122.3.0",
            "550.90",
            False,
        ),
    ],
)
def test_the_modules_version_and_flavour_come_from_its_banner(tmp_path, banner, version, is_open):
    module = kernel_module(build(tmp_path, {"proc/driver/nvidia/version": banner}))
    assert (module.version, module.open_source) == (version, is_open)


def test_features_are_spelled_as_nfd_spells_them(tmp_path):
    nic = "sys/bus/pci/devices/0000:01:00.0"
    root = build(
        tmp_path,
        {
            f"{nic}/vendor": "0x15b3",
            f"{nic}/class": "0x020700",
            f"{nic}/sriov_totalvfs": "8",
            "sys/module/ib_uverbs/x": "",
            "sys/module/rdma_ucm/x": "",
            "sys/block/sda/queue/rotational": "0",
            "sys/devices/system/cpu/cpu0/topology/thread_siblings_list": "0,32",
            "proc/sys/kernel/osrelease": "6.8.0+aws+",
            "boot/config-6.8.0+aws+": "CONFIG_NO_HZ=y\n# CONFIG_PREEMPT is not set",
            "proc/cpuinfo": "vendor_id\t: AuthenticAMD\ncpu family\t: 25\nmodel\t\t: 1\n"
            "model name\t: EPYC\nflags\t\t: sse aes avx512_vnni",
            "etc/os-release": "-> /usr/lib/os-release",
            "usr/lib/os-release": '\ufeffID=ubuntu\r\n# ID=other\r\nVERSION_ID="22.04"\r\n',
        },
    )
    assert all(re.search(agent_labels.PATTERN, key) for key in feature_labels(root))
    assert {key.removeprefix(PREFIX): value for key, value in feature_labels(root).items()} == {
        "pci-15b3.present": "true",
        "pci-15b3.sriov.capable": "true",
        "custom-rdma.capable": "true",
        "custom-rdma.available": "true",
        "kernel-version.full": "6.8.0_aws",
        "kernel-version.major": "6",
        "kernel-version.minor": "8",
        "kernel-version.revision": "0",
        "kernel-config.NO_HZ": "true",
        "system-os_release.ID": "ubuntu",
        "system-os_release.VERSION_ID": "22.04",
        "system-os_release.VERSION_ID.major": "22",
        "system-os_release.VERSION_ID.minor": "04",
        "cpu-model.vendor_id": "AMD",
        "cpu-model.family": "25",
        "cpu-model.id": "1",
        "cpu-cpuid.AESNI": "true",
        "cpu-cpuid.AVX512VNNI": "true",
        "cpu-hardware_multithreading": "true",
        "storage-nonrotationaldisk": "true",
    }


@pytest.mark.parametrize("on", [0, 1])
def test_secure_boot_is_read_from_its_efi_variable(tmp_path, on):
    variable = "sys/firmware/efi/efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c"
    assert host_status(build(tmp_path, {variable: f"\6\0\0\0{chr(on)}"})).secure_boot == bool(on)
