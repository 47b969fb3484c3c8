import ctypes
import json
import re

import pytest

pytestmark = pytest.mark.integration


def plain(value):
    if isinstance(value, ctypes.Structure):
        return {name: plain(getattr(value, name)) for name, *_ in value._fields_}
    if isinstance(value, list | tuple | ctypes.Array):
        return [plain(item) for item in value]
    return value.decode() if isinstance(value, bytes) else getattr(value, "value", value)


def ask(nvml, key, listed):
    name, selectors = re.fullmatch(r"(\w+)(?:\((.*)\))?", key).groups()
    arguments = [
        nvml.nvmlMemory_v2 if each == "v2" else int(each)
        for each in (selectors.split(",") if selectors else [])
    ]
    if not name.startswith(("nvmlInit", "nvmlSystem")) and name != "nvmlDeviceGetCount":
        arguments.insert(0, nvml.nvmlDeviceGetHandleByIndex(0))
    try:
        if name.endswith("PossiblePlacements"):
            found = listed(getattr(nvml, name), nvml.c_nvmlGpuInstancePlacement_t, *arguments)
            return {"value": [[each.start, each.size] for each in found]}
        return {"value": plain(getattr(nvml, name)(*arguments))}
    except nvml.NVMLError as error:
        return {"error": type(error).__name__}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("model", ["h100-80gb", "h200-141gb"])
def test_every_recorded_call_gets_the_recorded_answer(build, shared, listed, model):
    rig = build(f"{model}:1")
    nvml = rig.nvml(init=False)
    recorded = json.loads((shared / "hardware" / model / "nvml.json").read_text())
    recorded["nvmlDeviceGetUUID"]["value"] = rig.machine.uuids[0]  # blanked in the recording
    for answer in recorded.values():
        del answer["ms"]

    assert len(recorded) > 150
    assert {key: ask(nvml, key, listed) for key in recorded} == recorded


def test_the_kernel_and_the_driver_root_look_as_on_the_recorded_host(build, shared):
    rig = build("h200-141gb:1", root="/usr/local/nvidia", headless=True)
    host = (shared / "hardware/h200-141gb/host.txt").read_text()
    host = host.replace("GPU-00000000-1111-2222-3333-444444444444", rig.machine.uuids[0])
    top = rig.root / "usr/local/nvidia"
    files = {
        f"l {path.relative_to(top)} {path.readlink()}"
        if path.is_symlink()
        else f"{'d' if path.is_dir() else 'f'} {path.relative_to(top)}"
        for path in top.rglob("*")
    }
    device = rig.root / "sys/bus/pci/devices/0000:00:06.0"
    names = ("vendor", "device", "class", "subsystem_vendor", "subsystem_device", "numa_node")
    pci = [(device / name).read_text().strip() for name in names]
    minors = (rig.root / "proc/driver/nvidia-caps/mig-minors").read_text().splitlines()

    assert files == set(host.partition("link-target\n")[2].strip().splitlines())
    assert " ".join([device.name, *pci, (device / "driver").resolve(strict=True).name]) in host
    assert (rig.root / "proc/driver/nvidia/gpus" / device.name / "information").read_text() in host
    assert "\n".join([*minors[:20], f"{len(minors)} /proc/driver"]) in host
