"""Reads the node's operating system facts, and its Node Feature Discovery (NFD) labels.

Only the labels that GPU workloads and driver images select on are produced.
"""

import gzip
import re
from collections.abc import Iterator

from msgspec.structs import replace

from gpuyard.api.gpunode import HostStatus
from gpuyard.api.runtime import RuntimeStatus
from gpuyard.host.pci import pci_devices
from gpuyard.host.root import Root
from gpuyard.model.labels import label_value

PREFIX = "feature.node.kubernetes.io/"

_SECURE_BOOT = "/sys/firmware/efi/efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c"
_OS_RELEASE = ("/etc/os-release", "/usr/lib/os-release")
_MELLANOX = 0x15B3
_CPU_VENDORS = {"GenuineIntel": "Intel", "AuthenticAMD": "AMD"}
# NFD names flags as its cpuid library does. These are the ones that /proc/cpuinfo shows too.
_CPU_FLAGS_IN_CAPITALS = re.compile(r"adx|avx|avx2|avx_vnni|avx512\w+|amx_\w+|gfni|vaes|vpclmulqdq")
_CPU_FLAGS_RENAMED = {
    "aes": "AESNI",
    "cx8": "CMPXCHG8",
    "fma": "FMA3",
    "hypervisor": "HYPERVISOR",
    "sha_ni": "SHA",
    "svm": "SVM",
    "vmx": "VMX",
}
_KERNEL_OPTIONS = ("NO_HZ", "NO_HZ_IDLE", "NO_HZ_FULL", "PREEMPT")

Labels = Iterator[tuple[str, str]]


def feature_labels(root: Root) -> dict[str, str]:
    """Returns the node's `feature.node.kubernetes.io/` labels."""
    return {
        PREFIX + key: cleaned
        for source in (_pci, _kernel, _system, _cpu, _storage)
        for key, value in source(root)
        if (cleaned := label_value(re.sub(r"[^\w.-]", "_", value)))
    }


def host_status(root: Root) -> HostStatus:
    """Returns the operating system's part of a GpuNode's `status.host`."""
    release = _os_release(root)
    return HostStatus(
        os_id=release.get("ID", ""),
        os_version=release.get("VERSION_ID", ""),
        ostree_version=release.get("OSTREE_VERSION", ""),
        kernel=root.read("/proc/sys/kernel/osrelease"),
        secure_boot=secure_boot(root),
    )


def with_runtime(host: HostStatus, runtime: RuntimeStatus) -> HostStatus:
    """Returns `host` with the container runtime's status added."""
    config_file = runtime.default_handler_file if runtime.leaking_toolkit_config else ""
    return replace(host, runtime=runtime, nvidia_default_runtime=config_file)


def secure_boot(root: Root) -> bool:
    """Whether Secure Boot is on. The EFI variable has four bytes of attributes, then its value."""
    return root.read(_SECURE_BOOT)[4:] == "\x01"


def _os_release(root: Root) -> dict[str, str]:
    # People edit this file, unlike those in /sys and /proc, so it may have a byte order mark.
    texts = (root.read(root.resolve(path), "utf-8-sig") for path in _OS_RELEASE)
    text = next(filter(None, texts), "")
    return {key: value.strip("\"' \r") for key, value in re.findall(r"(?m)^(\w+)=(.*)", text)}


def _pci(root: Root) -> Labels:
    """Yields PCI labels in two forms: upstream NFD's, with the class, and NVIDIA's, without."""
    for device in pci_devices(root):
        family = device.device_class >> 8
        names = []
        if family in (0x03, 0x12) or device.device_class == 0x0B40:
            names.append(f"{device.device_class:04x}_{device.vendor:04x}")
        if family in (0x02, 0x03):
            names.append(f"{device.vendor:04x}")
        for name in names:
            yield f"pci-{name}.present", "true"
            if device.sriov:
                yield f"pci-{name}.sriov.capable", "true"
        if device.vendor == _MELLANOX:
            yield "custom-rdma.capable", "true"
    if {"ib_uverbs", "rdma_ucm"} <= set(root.names("/sys/module")):
        yield "custom-rdma.available", "true"


def _kernel(root: Root) -> Labels:
    release = root.read("/proc/sys/kernel/osrelease")
    yield "kernel-version.full", release
    yield from _version_parts("kernel-version", release, "major", "minor", "revision")
    try:
        config = gzip.decompress((root / "/proc/config.gz").read_bytes()).decode()
    except OSError:
        config = root.read(f"/boot/config-{release}")
    for option in _KERNEL_OPTIONS:
        if re.search(rf"^CONFIG_{option}=[ym]$", config, re.MULTILINE):
            yield f"kernel-config.{option}", "true"
    if root.read("/sys/fs/selinux/enforce") == "1":
        yield "kernel-selinux.enabled", "true"


def _system(root: Root) -> Labels:
    release = _os_release(root)
    for key in ("ID", "VERSION_ID", "OSTREE_VERSION"):
        yield f"system-os_release.{key}", release.get(key, "")
    version = release.get("VERSION_ID", "")
    yield from _version_parts("system-os_release.VERSION_ID", version, "major", "minor")


def _version_parts(prefix: str, version: str, *names: str) -> Labels:
    numbers = re.split(r"[^\d.]", version)[0].split(".")
    return ((f"{prefix}.{name}", number) for name, number in zip(names, numbers, strict=False))


def _cpu(root: Root) -> Labels:
    first = root.read("/proc/cpuinfo").partition("\n\n")[0]
    cpu = dict(re.findall(r"(?m)^(.+?)\s*: (.*)", first))
    vendor = cpu.get("vendor_id", "")
    yield "cpu-model.vendor_id", _CPU_VENDORS.get(vendor, vendor)
    yield "cpu-model.family", cpu.get("cpu family", "")
    yield "cpu-model.id", cpu.get("model", "")
    for flag in cpu.get("flags", "").split():
        if flag in _CPU_FLAGS_RENAMED:
            yield f"cpu-cpuid.{_CPU_FLAGS_RENAMED[flag]}", "true"
        elif _CPU_FLAGS_IN_CAPITALS.fullmatch(flag):
            yield f"cpu-cpuid.{flag.replace('_', '').upper()}", "true"
    for feature in cpu.get("Features", "").split():  # Arm's name for the flags.
        yield f"cpu-cpuid.{feature.upper()}", "true"
    if siblings := root.read("/sys/devices/system/cpu/cpu0/topology/thread_siblings_list"):
        yield "cpu-hardware_multithreading", str(not siblings.isdigit()).lower()


def _storage(root: Root) -> Labels:
    disks = root.names("/sys/block")
    if any(root.read(f"/sys/block/{disk}/queue/rotational") == "0" for disk in disks):
        yield "storage-nonrotationaldisk", "true"
