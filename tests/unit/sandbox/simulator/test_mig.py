import json
import re
from ctypes import byref

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuyard.errors import GpuyardError
from gpuyard.sandbox.simulator import mig, models, partition, topology
from gpuyard.sandbox.simulator.store import Failure

pytestmark = pytest.mark.integration

MIG_MODELS = [name for name in models.NAMES if models.load(name)["mig"]]
ONE_G, THREE_G, ONE_G_ME = 19, 9, 20  # profile IDs
CLIENT = "import pynvml; pynvml.nvmlInit(); print(flush=True); input()"


def first_gpu(rig):
    nvml = rig.nvml()
    return nvml, nvml.nvmlDeviceGetHandleByIndex(0)


@pytest.fixture
def h100(build):
    rig = build("h100-80gb:2")
    nvml, gpu = first_gpu(rig)
    assert nvml.nvmlDeviceSetMigMode(gpu, 1) == nvml.NVML_SUCCESS
    return rig, nvml, gpu


def test_an_instance_becomes_a_device_with_capability_files(h100, listed):
    rig, nvml, gpu = h100
    placement = nvml.c_nvmlGpuInstancePlacement_t(4, 4)
    instance = nvml.nvmlDeviceCreateGpuInstanceWithPlacement(gpu, THREE_G, byref(placement))
    with pytest.raises(nvml.NVMLError_NotFound):
        nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, 0)
    profile = nvml.nvmlGpuInstanceGetComputeInstanceProfileInfo(instance, 2, 0)
    compute = nvml.nvmlGpuInstanceCreateComputeInstance(instance, profile.id)

    uuid = nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, 0))
    device = nvml.nvmlDeviceGetHandleByUUID(uuid)
    parent = nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device)
    (found,) = listed(nvml.nvmlDeviceGetGpuInstances, nvml.c_nvmlGpuInstance_t, gpu, THREE_G)
    info = nvml.nvmlGpuInstanceGetInfo(found)
    assert (info.id, info.profileId, info.placement.start) == (2, THREE_G, 4)
    assert nvml.nvmlDeviceGetName(device) == "NVIDIA H100 80GB HBM3 MIG 3g.40gb"
    assert nvml.nvmlDeviceGetUUID(parent) == rig.machine.uuids[0]
    assert nvml.nvmlDeviceGetGpuInstanceId(device) == 2
    assert nvml.nvmlDeviceGetMaxMigDeviceCount(gpu) == 7

    capabilities = rig.root / "proc/driver/nvidia/capabilities/gpu1/mig"  # by minor, not index
    minor = (capabilities / "gi2/ci0/access").read_text().split()[1]
    minors = (rig.root / "proc/driver/nvidia-caps/mig-minors").read_text()
    assert f"gpu1/gi2/ci0/access {minor}\n" in minors

    with pytest.raises(nvml.NVMLError_InUse, match="In use"):
        nvml.nvmlGpuInstanceDestroy(instance)
    nvml.nvmlComputeInstanceDestroy(compute)
    nvml.nvmlGpuInstanceDestroy(instance)
    assert not list(capabilities.iterdir())
    with pytest.raises(nvml.NVMLError_InvalidArgument):
        nvml.nvmlDeviceGetUUID(device)


def test_an_enum_index_is_not_a_profile_id(h100):
    _, nvml, gpu = h100
    with pytest.raises(nvml.NVMLError_InvalidArgument):
        nvml.nvmlDeviceCreateGpuInstance(gpu, nvml.NVML_GPU_INSTANCE_PROFILE_3_SLICE)


@pytest.mark.parametrize(
    ("start", "size", "error"),
    [(4, 4, "InsufficientResources"), (1, 4, "InvalidArgument"), (0, 3, "InvalidArgument")],
)
def test_a_placement_must_be_possible_and_free(h100, start, size, error):
    rig, nvml, gpu = h100
    rig.machine.partition(0, ["1g.10gb@6"])
    placement = nvml.c_nvmlGpuInstancePlacement_t(start, size)
    with pytest.raises(getattr(nvml, f"NVMLError_{error}")):
        nvml.nvmlDeviceCreateGpuInstanceWithPlacement(gpu, THREE_G, byref(placement))


def test_instances_are_limited_by_profile_as_well_as_by_room(h100):
    _, nvml, gpu = h100
    nvml.nvmlDeviceCreateGpuInstance(gpu, ONE_G_ME)
    assert nvml.nvmlDeviceGetGpuInstanceRemainingCapacity(gpu, ONE_G) == 6
    with pytest.raises(nvml.NVMLError_InsufficientResources):
        nvml.nvmlDeviceCreateGpuInstance(gpu, ONE_G_ME)


def test_split_compute_instances_share_a_gpu_instance(h100):
    rig, nvml, gpu = h100
    uuids = rig.machine.partition(0, ["1c.3g.40gb", "2c.3g.40gb"])
    small, large = map(nvml.nvmlDeviceGetHandleByUUID, uuids)
    attributes = nvml.nvmlDeviceGetAttributes(small)
    number = nvml.nvmlDeviceGetGpuInstanceId(small)

    assert nvml.nvmlDeviceGetName(large).endswith("MIG 2c.3g.40gb")
    assert nvml.nvmlDeviceGetGpuInstanceId(large) == number
    assert (attributes.gpuInstanceSliceCount, attributes.computeInstanceSliceCount) == (3, 1)
    with pytest.raises(nvml.NVMLError_InsufficientResources):
        nvml.nvmlGpuInstanceCreateComputeInstance(nvml.nvmlDeviceGetGpuInstanceById(gpu, number), 0)


def test_devices_agree_with_a_real_h100s_listing_and_labels(h100, shared):
    rig, nvml, gpu = h100
    dumps = shared / "data/cloud-native-docs/gpu-operator/manifests/output"
    names = re.findall(r"MIG (\S+)", (dumps / "mig-mixed-nvidia-smi.txt").read_text())
    labels = json.loads((dumps / "mig-mixed-node-labels.json").read_text())
    rig.machine.partition(0, names)
    assert len(names) == 4
    for index, name in enumerate(names):
        device = nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, index)
        found, prefix = nvml.nvmlDeviceGetAttributes(device), f"nvidia.com/mig-{name}"
        assert nvml.nvmlDeviceGetName(device).replace(" ", "-") == labels[f"{prefix}.product"]
        assert found.multiprocessorCount == int(labels[f"{prefix}.multiprocessors"])
        assert found.sharedCopyEngineCount == int(labels[f"{prefix}.engines.copy"])
        assert found.sharedJpegCount == int(labels[f"{prefix}.engines.jpeg"])


def test_only_a_busy_instance_resists_destruction(h100, listed, monkeypatch):
    rig, nvml, gpu = h100
    uuids = rig.machine.partition(0, ["1g.10gb@0", "1g.10gb@1", "1g.10gb@2"])
    rig.machine.set_processes(0, [4242], device=uuids[0])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", uuids[1])
    cuda, context = rig.load("libcuda.so.1"), nvml.c_void_p()
    assert cuda.cuInit(0) == cuda.cuCtxCreate_v2(byref(context), 0, 0) == 0
    instances = listed(nvml.nvmlDeviceGetGpuInstances, nvml.c_nvmlGpuInstance_t, gpu, ONE_G)
    computes = [nvml.nvmlGpuInstanceGetComputeInstanceById(each, 0) for each in instances]

    (process,) = nvml.nvmlDeviceGetComputeRunningProcesses(gpu)
    assert process.gpuInstanceId == nvml.nvmlGpuInstanceGetInfo(instances[0]).id
    for compute in computes[:2]:
        with pytest.raises(nvml.NVMLError_InUse):
            nvml.nvmlComputeInstanceDestroy(compute)
    nvml.nvmlComputeInstanceDestroy(computes[2])
    cuda.cuCtxDestroy_v2(context)
    nvml.nvmlComputeInstanceDestroy(computes[1])


def test_the_mode_stays_on_while_instances_exist(h100):
    _, nvml, gpu = h100
    nvml.nvmlDeviceCreateGpuInstance(gpu, ONE_G)
    with pytest.raises(nvml.NVMLError_InUse):
        nvml.nvmlDeviceSetMigMode(gpu, 0)
    assert nvml.nvmlDeviceGetMigMode(gpu) == [1, 1]


def test_another_client_blocks_a_mode_change_until_it_dies(build):
    rig = build("h100-80gb:1")
    nvml, gpu = first_gpu(rig)
    with rig.start(CLIENT) as client:
        client.stdout.readline()
        with pytest.raises(nvml.NVMLError_InUse):
            nvml.nvmlDeviceSetMigMode(gpu, 1)
        client.kill()
    assert nvml.nvmlDeviceSetMigMode(gpu, 1) == nvml.NVML_SUCCESS


def test_a_busy_ampere_card_keeps_the_mode_pending_until_a_reset(build):
    rig = build("a100-40gb:1")
    nvml, gpu = first_gpu(rig)
    rig.machine.set_processes(0, [4242])
    assert nvml.nvmlDeviceSetMigMode(gpu, 1) == nvml.NVML_ERROR_IN_USE
    assert nvml.nvmlDeviceGetMigMode(gpu) == [0, 1]
    with pytest.raises(nvml.NVMLError_NotSupported):
        nvml.nvmlDeviceCreateGpuInstance(gpu, ONE_G)

    rig.machine.set_processes(0, [])
    with pytest.raises(GpuyardError, match="in use"):
        rig.machine.reset(0)
    nvml.nvmlShutdown()
    rig.machine.reset(0)
    nvml, gpu = first_gpu(rig)
    assert nvml.nvmlDeviceGetMigMode(gpu) == [1, 1]


def test_ampere_in_a_virtual_machine_needs_a_reboot(build):
    rig = build("a30:1")
    rig.machine.set_resettable(False)
    nvml, gpu = first_gpu(rig)
    assert nvml.nvmlDeviceSetMigMode(gpu, 1) == nvml.NVML_ERROR_RESET_REQUIRED
    assert nvml.nvmlDeviceGetMigMode(gpu) == [0, 1]
    with pytest.raises(GpuyardError, match="cannot be reset"):
        rig.machine.reset(0)
    rig.machine.boot()
    assert nvml.nvmlDeviceGetMigMode(gpu) == [1, 1]


@pytest.mark.parametrize(("model", "mode"), [("a100-80gb", 1), ("h100-80gb", 0)])
def test_no_instance_and_only_amperes_mode_survives_a_reboot(build, model, mode):
    rig = build(f"{model}:1")
    rig.machine.partition(0, ["3g.40gb"])
    rig.machine.boot()
    nvml, gpu = first_gpu(rig)
    assert nvml.nvmlDeviceGetMigMode(gpu) == [mode, mode]
    with pytest.raises(nvml.NVMLError_NotFound):
        nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, 0)


def test_a_card_without_mig_says_so(build):
    nvml, gpu = first_gpu(build("l4:1"))
    with pytest.raises(nvml.NVMLError_NotSupported):
        nvml.nvmlDeviceGetMigMode(gpu)


@pytest.mark.parametrize(
    ("names", "said"), [(["4g.40gb", "4g.40gb"], "does not fit"), (["1g.5gb"], "It has 1g.10gb")]
)
def test_an_impossible_partition_changes_nothing(h100, names, said):
    rig, nvml, _ = h100
    (uuid,) = rig.machine.partition(0, ["7g.80gb"])
    with pytest.raises(GpuyardError, match=said):
        rig.machine.partition(0, names)
    assert nvml.nvmlDeviceGetName(nvml.nvmlDeviceGetHandleByUUID(uuid)).endswith("7g.80gb")


@given(st.sampled_from(MIG_MODELS), st.data())
def test_whatever_can_be_created_fits_the_card_and_can_be_asked_for_by_name(model, data):
    (card,), _ = topology.build([model], "seed")
    profiles = mig.table(card)["profiles"]
    for profile in data.draw(st.lists(st.sampled_from(profiles), min_size=1, max_size=12)):
        start = data.draw(st.sampled_from(profile["starts"]))
        try:
            mig.create_instance(card, profile, start)
        except Failure:
            continue
    made = card["instances"]
    memory = [n for i in made for n in range(i["start"], i["start"] + i["profile"]["size"])]

    assert len(set(memory)) == len(memory)
    assert sum(i["profile"]["slices"] for i in made) <= max(p["slices"] for p in profiles)
    assert len({instance["id"] for instance in made}) == len(made)
    assert len(set(partition.apply(card, [i["profile"]["name"] for i in made]))) == len(made)
