"""Which pods `migrate` warns of, for the toolkit's variables."""

import msgspec
import pytest

from gpuyard.api.extra_devices import ExtraDevices
from gpuyard.diagnose.extra_devices import ungranted
from gpuyard.kube.pod_detail import PodDetail


@pytest.mark.parametrize(
    ("variable", "gpus", "granted", "missing"),
    [
        ("NVIDIA_GDS=enabled", 1, {}, ["gds: true"]),
        ("NVIDIA_GDS=enabled", 1, {"gds": True}, []),
        ("NVIDIA_GDS=enabled", 0, {}, []),
        ("NVIDIA_GDS=disabled", 1, {}, []),
        ("NVIDIA_MOFED=enabled", 1, {"gds": True}, ["infiniband: true"]),
        ("NVIDIA_NVSWITCH=enabled", 1, {}, ["nvswitch: true"]),
        ("NVIDIA_IMEX_CHANNELS=0,1", 1, {"imex_channels": (0,)}, ["imexChannels: [0, 1]"]),
        ("NVIDIA_IMEX_CHANNELS=0", 1, {"imex_channels": (0,)}, []),
        ("NVIDIA_IMEX_CHANNELS=", 1, {}, []),
    ],
)
def test_only_what_a_gpu_pod_would_lose_is_named(variable, gpus, granted, missing):
    name, value = variable.split("=")
    container = {
        "env": [{"name": name, "value": value}],
        "resources": {"limits": {"nvidia.com/gpu": str(gpus)}},
    }
    pod = msgspec.convert({"spec": {"containers": [container]}}, PodDetail)
    assert [setting for *_, setting in ungranted([pod], ExtraDevices(**granted))] == missing
