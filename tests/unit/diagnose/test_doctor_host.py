"""`doctor --host`, on scratch machines."""

import pytest

from gpuyard.sandbox.simulator.driver import Driver
from gpuyard.sandbox.simulator.loader import scratch_machine
from gpuyard.sandbox.simulator.machine import Machine
from tests.commands import as_json, findings

SECURE_BOOT = "sys/firmware/efi/efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c"
CONTAINERD = "etc/containerd/config.toml"
NVIDIA = """version = 2
[plugins."io.containerd.grpc.v1.cri"]
enable_cdi = false
containerd.default_runtime_name = "nvidia"
"""


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def doctor(root, environment):
    status, report = as_json("doctor", "--host", "--root", root, env=environment)
    return status, set(findings(report))


def test_a_sound_host_passes_and_each_pitfall_is_then_found():
    with scratch_machine(["a100-40gb"]) as (root, environment):
        assert doctor(root, environment) == (0, set())
        write(root, {SECURE_BOOT: "\6\0\0\0\1"})
        assert doctor(root, environment) == (0, {"SecureBoot"})
        Machine(root).partition(0, [])  # This makes /sys anew, with Secure Boot off.
        plugin = "var/lib/kubelet/device-plugins/nvidia-gpu.sock"
        write(root, {CONTAINERD: NVIDIA, plugin: "", "sys/module/nouveau/refcnt": "0"})
        pitfalls = {"MigWithoutSlices", "NvidiaDefaultRuntime", "OtherPlugin", "NouveauLoaded"}
        assert doctor(root, environment) == (1, pitfalls | {"CdiOff"})


@pytest.mark.parametrize(
    ("driver", "reason"),
    [(Driver(module_version="570.1.2"), "DriverMismatch"), (None, "DriverMissing")],
)
def test_a_broken_driver_is_found(driver, reason):
    with scratch_machine(["t4"], driver=driver) as (root, environment):
        assert doctor(root, environment) == (1, {reason})
