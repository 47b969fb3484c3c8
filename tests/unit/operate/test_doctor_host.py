"""`doctor --host`, on scratch machines."""

import pytest

from gpuyard.host.root import Root
from gpuyard.host.runtime import nvidia_default_runtime
from gpuyard.sandbox.simulator.driver import Driver
from gpuyard.sandbox.simulator.loader import scratch_machine
from gpuyard.sandbox.simulator.machine import Machine
from tests.commands import as_json, findings

SECURE_BOOT = "sys/firmware/efi/efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c"
CONTAINERD = "etc/containerd/config.toml"
CRI = '[plugins."io.containerd.grpc.v1.cri".containerd]\n'
NVIDIA = CRI + 'default_runtime_name = "nvidia"\n'
RUNC = CRI + 'default_runtime_name = "runc"\n'
TOOLKIT = "etc/nvidia-container-runtime/config.toml"
CRIO = "etc/crio/crio.conf.d/99-nvidia.toml"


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
        assert doctor(root, environment) == (1, pitfalls)


@pytest.mark.parametrize(
    ("driver", "reason"),
    [(Driver(module_version="570.1.2"), "DriverMismatch"), (None, "DriverMissing")],
)
def test_a_broken_driver_is_found(driver, reason):
    with scratch_machine(["t4"], driver=driver) as (root, environment):
        assert doctor(root, environment) == (1, {reason})


@pytest.mark.parametrize(
    ("files", "culprit"),
    [
        ({}, ""),
        ({CONTAINERD: "not [toml"}, ""),
        ({CONTAINERD: RUNC + "runtimes.nvidia.options.BinaryName = 'nvidia-c'"}, ""),
        ({CONTAINERD: RUNC + "runtimes.runc.options.BinaryName = 'nvidia-c'"}, CONTAINERD),
        ({CONTAINERD: "\ufeff" + NVIDIA.replace("\n", "\r\n")}, CONTAINERD),
        ({CONTAINERD: NVIDIA, "etc/containerd/conf.d/9.toml": RUNC}, ""),
        ({CRIO: '[crio.runtime]\ndefault_runtime = "nvidia"'}, CRIO),
        (
            {
                CONTAINERD: NVIDIA,
                TOOLKIT: "accept-nvidia-visible-devices-envvar-when-unprivileged = false",
            },
            "",
        ),
    ],
)
def test_only_a_default_runtime_that_gives_gpus_away_is_blamed(tmp_path, files, culprit):
    write(tmp_path, files)
    assert nvidia_default_runtime(Root(tmp_path)).lstrip("/") == culprit
