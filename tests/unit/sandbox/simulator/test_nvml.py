import ctypes
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from gpuyard.errors import UsageError
from gpuyard.sandbox.simulator import models
from gpuyard.sandbox.simulator.machine import Driver
from gpuyard.sandbox.simulator.nvml.library import symbols

pytestmark = pytest.mark.integration


def handles(nvml):
    return [nvml.nvmlDeviceGetHandleByIndex(i) for i in range(nvml.nvmlDeviceGetCount())]


@pytest.mark.parametrize("model", models.NAMES)
def test_nvml_agrees_with_sysfs_and_procfs(build, model):
    rig = build(f"{model}:4")
    nvml = rig.nvml()
    assert len(handles(nvml)) == 4
    for index, gpu in enumerate(handles(nvml)):
        pci, uuid = nvml.nvmlDeviceGetPciInfo(gpu), nvml.nvmlDeviceGetUUID(gpu)
        minor, address = nvml.nvmlDeviceGetMinorNumber(gpu), pci.busId[4:].lower()
        device = rig.root / "sys/bus/pci/devices" / address
        information = (rig.root / "proc/driver/nvidia/gpus" / address / "information").read_text()

        assert int((device / "device").read_text(), 16) == pci.pciDeviceId >> 16
        assert int((device / "numa_node").read_text()) == index // 2
        assert uuid in information
        assert f"Device Minor: \t {minor}\n" in information
        assert minor != index
        assert nvml.nvmlDeviceGetIndex(nvml.nvmlDeviceGetHandleByUUID(uuid)) == index
        assert nvml.nvmlDeviceGetIndex(nvml.nvmlDeviceGetHandleByPciBusId(address)) == index
        assert nvml.nvmlDeviceGetIndex(nvml.nvmlDeviceGetHandleByPciBusId(pci.busId)) == index


@pytest.mark.parametrize("model", models.NAMES)
def test_a_model_answers_only_calls_that_exist(model):
    assert {key.partition("(")[0] for key in models.load(model)["answers"]} <= symbols()


def test_eight_sxm_cards_hang_on_nvswitches(build):
    rig = build("h100-80gb:8")
    nvml = rig.nvml()
    gpus = handles(nvml)
    ends = {nvml.nvmlDeviceGetNvLinkRemotePciInfo(gpus[0], link).busId for link in range(18)}
    devices = [rig.root / "sys/bus/pci/devices" / end[4:].lower() for end in ends]
    levels = [nvml.nvmlDeviceGetTopologyCommonAncestor(gpus[0], gpus[n]) for n in (1, 2, 4)]

    assert [(device / "class").read_text() for device in devices] == ["0x068000\n"] * 4
    assert nvml.nvmlDeviceGetNvLinkState(gpus[7], 17) == 1
    assert nvml.nvmlDeviceGetNvLinkRemoteDeviceType(gpus[7], 0) == 2
    assert levels == [nvml.NVML_TOPOLOGY_SINGLE, nvml.NVML_TOPOLOGY_NODE, nvml.NVML_TOPOLOGY_SYSTEM]


def test_a30s_are_bridged_in_pairs(build):
    nvml = build("a30:3").nvml()
    first, second, odd = handles(nvml)
    far_end = nvml.nvmlDeviceGetNvLinkRemotePciInfo(first, 3)
    assert far_end.busId == nvml.nvmlDeviceGetPciInfo(second).busId
    assert nvml.nvmlDeviceGetNvLinkRemoteDeviceType(second, 0) == nvml.NVML_NVLINK_DEVICE_TYPE_GPU
    with pytest.raises(nvml.NVMLError_NotSupported):
        nvml.nvmlDeviceGetNvLinkState(odd, 0)


def test_the_fabric_reports_when_it_is_ready(build):
    rig = build("b200:8")
    nvml = rig.nvml()
    info = nvml.c_nvmlGpuFabricInfoV_t()
    for ready, state in ((False, "IN_PROGRESS"), (True, "COMPLETED")):
        rig.machine.set_fabric(ready=ready)
        nvml.nvmlDeviceGetGpuFabricInfoV(handles(nvml)[0], ctypes.byref(info))
        assert info.state == getattr(nvml, f"NVML_GPU_FABRIC_STATE_{state}")


@pytest.mark.parametrize(
    ("gpus", "driver", "error"),
    [
        ("t4:1", {"module_version": "570.86.15"}, "LibRmVersionMismatch"),
        ("t4:1", {"loaded": False}, "DriverNotLoaded"),
        ("b200:1", {"flavour": "proprietary"}, "DriverNotLoaded"),
    ],
)
def test_a_broken_driver_fails_at_the_start(build, gpus, driver, error):
    nvml = build(gpus, **driver).nvml(init=False)
    with pytest.raises(getattr(nvml, f"NVMLError_{error}")):
        nvml.nvmlInit()


def test_a_card_that_the_module_cannot_drive_is_only_on_pci(build):
    rig = build("gtx-1080-ti:1+l4:1", flavour="open")
    nvml = rig.nvml()
    old = rig.root / "sys/bus/pci/devices/0000:1a:00.0"
    assert [nvml.nvmlDeviceGetName(gpu) for gpu in handles(nvml)] == ["NVIDIA L4"]
    assert (old / "class").read_text() == "0x030000\n"
    assert not (old / "driver").is_symlink()
    with pytest.raises(nvml.NVMLError_NotFound):
        nvml.nvmlDeviceGetHandleByPciBusId(old.name)


def test_a_loaded_library_outlives_an_upgrade(build):
    rig = build("t4:1")
    old = rig.nvml()
    rig.machine.install_driver(Driver("595.91.07"))
    assert old.nvmlSystemGetNVMLVersion() == "13.580.178.04"
    old.nvmlShutdown()
    with pytest.raises(old.NVMLError_LibRmVersionMismatch):
        old.nvmlInit()
    assert rig.nvml().nvmlSystemGetDriverVersion() == "595.91.07"
    assert not list(rig.root.rglob("*580.178.04"))


def test_handles_do_not_work_after_shutdown(build):
    nvml = build("t4:1").nvml()
    (gpu,) = handles(nvml)
    nvml.nvmlShutdown()
    with pytest.raises(nvml.NVMLError_Uninitialized):
        nvml.nvmlDeviceGetName(gpu)


def test_a_lost_card_fails_alone(build):
    rig = build("t4:2")
    nvml = rig.nvml()
    lost, other = handles(nvml)
    rig.machine.fault(0, "lost")
    with pytest.raises(nvml.NVMLError_GpuIsLost):
        nvml.nvmlDeviceGetPowerUsage(lost)
    with pytest.raises(nvml.NVMLError_GpuIsLost):
        nvml.nvmlDeviceGetHandleByIndex(0)
    assert nvml.nvmlDeviceGetName(other) == "Tesla T4"


def test_a_call_on_a_hanging_card_returns_once_it_is_cleared(build):
    rig = build("t4:2")
    nvml = rig.nvml()
    hanging, other = handles(nvml)
    rig.machine.fault(0, "hang")
    with ThreadPoolExecutor() as pool:
        call = pool.submit(nvml.nvmlDeviceGetName, hanging)
        try:
            assert nvml.nvmlDeviceGetName(other) == "Tesla T4"
            assert wait([call], timeout=0.1).not_done
        finally:
            rig.machine.fault(0, "clear")
        assert call.result() == "Tesla T4"


def test_events_arrive_once_and_only_for_what_was_registered(build):
    rig = build("a30:2")
    nvml = rig.nvml()
    rig.machine.fault(1, "xid", 13)
    events = nvml.nvmlEventSetCreate()
    xid, ecc = nvml.nvmlEventTypeXidCriticalError, nvml.nvmlEventTypeDoubleBitEccError
    nvml.nvmlDeviceRegisterEvents(handles(nvml)[1], xid | ecc, events)
    rig.machine.fault(0, "xid", 31)
    rig.machine.fault(1, "ecc")
    rig.machine.fault(1, "xid", 94)

    seen = [nvml.nvmlEventSetWait(events, 0) for _ in range(3)]
    assert [(e.eventType, e.eventData) for e in seen] == [(ecc, 0), (xid, 48), (xid, 94)]
    assert {nvml.nvmlDeviceGetIndex(event.device) for event in seen} == {1}
    with pytest.raises(nvml.NVMLError_Timeout):
        nvml.nvmlEventSetWait(events, 1)


def test_a_boot_clears_faults_but_not_the_lifetime_count_of_ecc_errors(build):
    rig = build("a30:1")
    nvml = rig.nvml()
    (gpu,) = handles(nvml)

    def volatile_and_aggregate():
        return [nvml.nvmlDeviceGetTotalEccErrors(gpu, 1, counter) for counter in (0, 1)]

    rig.machine.fault(0, "ecc")
    assert volatile_and_aggregate() == [1, 1]
    rig.machine.fault(0, "lost")
    rig.machine.fault(0, "hang")
    rig.machine.boot()
    assert volatile_and_aggregate() == [0, 1]


def test_processes_are_listed_by_kind(build):
    rig = build("t4:2")
    nvml = rig.nvml()
    first, second = handles(nvml)
    rig.machine.set_processes(0, [41, 42])
    rig.machine.set_processes(1, [7], graphics=True)
    assert [p.pid for p in nvml.nvmlDeviceGetComputeRunningProcesses(first)] == [41, 42]
    assert [p.pid for p in nvml.nvmlDeviceGetGraphicsRunningProcesses(second)] == [7]
    assert nvml.nvmlDeviceGetComputeRunningProcesses(second) == []


def test_a_call_fails_by_name_on_one_card_as_often_as_asked(build):
    rig = build("t4:2")
    nvml = rig.nvml()
    rig.machine.fail_call("nvmlDeviceGetHandleByIndex", nvml.NVML_ERROR_UNKNOWN, gpu=1, times=2)
    for _ in range(2):
        assert nvml.nvmlDeviceGetHandleByIndex(0)
        with pytest.raises(nvml.NVMLError_Unknown):
            nvml.nvmlDeviceGetHandleByIndex(1)
    assert nvml.nvmlDeviceGetHandleByIndex(1)


def test_a_call_is_slow_until_calls_are_restored(build, monkeypatch):
    rig, slept = build("t4:1"), []
    monkeypatch.setattr("time.sleep", slept.append)
    rig.machine.delay_call("nvmlInit", 30)
    rig.nvml()
    rig.machine.restore_calls()
    rig.nvml()
    assert slept == [30]


def test_a_misspelt_call_is_refused(build):
    with pytest.raises(UsageError, match="nearest is nvmlDeviceSetMigMode"):
        build("t4:1").machine.fail_call("nvmlDeviceSetMIGMode", 999)
