import pytest
from msgspec.structs import replace

from gpuyard.api.mig import MigConfig
from gpuyard.errors import GpuyardError, UsageError
from gpuyard.host import reslice
from gpuyard.model import catalog
from gpuyard.model.layouts import LayoutError, resolve
from gpuyard.model.profiles import UNPLACED, derived_name, slice_counts
from gpuyard.planner.mig.changes import plan
from gpuyard.planner.mig.steps import SetMode

pytestmark = pytest.mark.integration

NOT_SUPPORTED, NO_PERMISSION, FUNCTION_NOT_FOUND, UNKNOWN = 3, 4, 13, 999


# No one kernel module drives both the oldest card and the newest.
@pytest.mark.parametrize("models", [catalog.MODELS[:3], catalog.MODELS[3:]])
async def test_the_catalog_is_what_the_simulator_answers_through_nvml(host, models):
    machine = host(*models)
    for index, model in enumerate(models):
        seen, listed = await machine.card(index), catalog.card(model, index)
        assert replace(seen.pci, address=listed.pci.address, numa_node=None) == listed.pci
        # These identify one card, so the catalog of models cannot have them.
        assert bool(seen.gpu.serial) == ("GeForce" not in seen.gpu.name)
        assert replace(seen.gpu, uuid=listed.gpu.uuid, minor=index, serial="") == listed.gpu


def test_an_unknown_model_is_refused_with_the_known_ones():
    with pytest.raises(UsageError, match="h100-80gb"):
        catalog.card("h100")


async def test_instances_come_with_their_places_slices_and_capability_minors(host):
    machine = host("h100-80gb", "h100-80gb")
    uuids = machine.machine.partition(0, ["1g.10gb+me@2", "2c.3g.40gb@4", "1c.3g.40gb@4"])
    gpu = await machine.gpu()
    assert [(i.profile, i.start, i.size) for i in gpu.instances] == [
        ("1g.10gb+me", 2, 1),
        ("3g.40gb", 4, 4),
    ]
    slices = [each for instance in gpu.instances for each in instance.slices]
    assert [each.uuid for each in slices] == uuids
    assert [each.name for each in slices] == ["1g.10gb+me", "2c.3g.40gb", "1c.3g.40gb"]
    minors = reslice.capability_minors(machine.root, gpu)
    for instance in gpu.instances:
        folder = f"/proc/driver/nvidia/capabilities/gpu{gpu.minor}/mig/gi{instance.id}"
        for each in instance.slices:
            files = (f"{folder}/access", f"{folder}/ci{each.id}/access")
            assert minors[each.uuid] == tuple(int(machine.root.read(f).split()[1]) for f in files)
    with pytest.raises(GpuyardError, match="does not list gpu99"):
        reslice.capability_minors(machine.root, replace(gpu, minor=99))


async def test_a_driver_that_names_no_profiles_gives_the_same_names(host):
    models = [model for model in catalog.MODELS if catalog.card(model).gpu.mig_capable]
    machine = host(*models)
    for index, model in enumerate(models):
        # Only the second version is missing, and it is asked for first.
        machine.machine.fail_call(
            "nvmlDeviceGetGpuInstanceProfileInfo", FUNCTION_NOT_FOUND, times=1
        )
        assert (await machine.gpu(index)).profiles == catalog.card(model).gpu.profiles


def test_a_name_is_derived_even_if_the_cards_memory_is_not_reported():
    assert derived_name(3, 19968, 0) == "3g.20gb"


@pytest.mark.parametrize("refusal", [NOT_SUPPORTED, UNKNOWN])
async def test_a_card_that_reports_no_profiles_with_mig_off_is_planned_in_two_passes(host, refusal):
    machine = host("a100-40gb")
    machine.machine.fail_call("nvmlDeviceGetGpuInstanceProfileInfo", refusal)
    card = await machine.card()
    assert card.gpu.profiles == ()
    machine.machine.restore_calls()
    [wanted] = resolve("all-1g.5gb", {}, [card]).values()
    planned = plan(card.gpu, wanted)
    assert planned.steps == (SetMode(True),)
    await reslice.apply(machine.root, machine.nvml, card, planned.steps)
    [wanted] = resolve("all-1g.5gb", {}, [await machine.card()]).values()
    await machine.change(wanted)
    assert slice_counts(await machine.gpu()) == {"1g.5gb": 7}


async def test_a_user_other_than_root_sees_the_slices_but_not_their_places(host):
    machine = host("a30")
    machine.machine.partition(0, ["1g.6gb+me", "1c.2g.12gb"])
    for call in ("nvmlDeviceGetGpuInstances", "nvmlDeviceGetGpuInstancePossiblePlacements"):
        machine.machine.fail_call(call, NO_PERMISSION)
    gpu = await machine.gpu()
    assert slice_counts(gpu) == {"1g.6gb+me": 1, "1c.2g.12gb": 1}
    assert {instance.start for instance in gpu.instances} == {UNPLACED}
    assert plan(gpu, MigConfig(mig=True, slices=slice_counts(gpu))).done
    with pytest.raises(LayoutError, match="as root"):
        plan(gpu, MigConfig(mig=True, slices={"1g.6gb": 1}))


async def test_processes_are_listed_by_slice_or_by_card(host):
    machine = host("a30", "a30")
    first, second, _ = machine.machine.partition(0, ["1g.6gb"] * 3)
    machine.machine.set_processes(0, [11, 12], device=first)
    machine.machine.set_processes(0, [13], device=second, graphics=True)
    machine.machine.set_processes(1, [21])
    cut, whole = await machine.card(0), await machine.card(1)
    assert await reslice.users(machine.nvml, cut) == {first: [11, 12], second: [13]}
    assert await reslice.users(machine.nvml, whole) == {whole.gpu.uuid: [21]}
