import pytest

from gpuyard.host import telemetry
from gpuyard.host.nvml.client import NvmlError
from gpuyard.model.health import DriverEvent, HealthSample, faults
from gpuyard.sandbox.simulator import models
from tests.unit import rigs
from tests.unit.rigs import until

pytestmark = pytest.mark.integration

build = rigs.build

SIGNALS = {
    "ecc": "UncorrectableEcc",
    "remap-failed": "RowRemapFailed",
    "narrow-link": "PcieLinkNarrowed",
    "nvlink-down": "NvLinkDown",
    "fabric-failed": "FabricFailed",
    "overheat": "ThermalSlowdown",
    "power-brake": "PowerBrake",
}


async def watch(rig):
    """A function that gives the reasons of each card's faults since now."""
    first = {address: await telemetry.read_health(rig.nvml, address) for address in rig.addresses}

    async def reasons(gpu):
        address = rig.addresses[gpu]
        found = faults(await telemetry.read_health(rig.nvml, address), first[address])
        return [fault.reason for fault in found]

    return reasons


async def listen(rig):
    events = []
    rig.nvml.on_event = events.append
    await telemetry.listen(rig.nvml, rig.addresses)
    return events


async def test_no_model_has_a_fault_when_new(build):
    reasons = await watch(build("+".join(f"{name}:1" for name in models.NAMES if name != "b200")))
    assert [await reasons(gpu) for gpu in range(8)] == [[]] * 8


async def test_what_a_card_cannot_give_is_none(build):
    rig = build("gtx-1080-ti:1")
    assert await telemetry.read_health(rig.nvml, rig.addresses[0]) == HealthSample(
        pcie_width=16, slowdown="none", recovery_action="none"
    )


async def test_each_signal_marks_one_card_until_it_clears(build):
    rig = build("h100-80gb:4")
    reasons = await watch(rig)
    for kind, reason in SIGNALS.items():
        rig.machine.fault(2, kind)
        also = ["RowRemapPending", "ResetNeeded"] if kind == "ecc" else []
        assert [await reasons(gpu) for gpu in range(4)] == [[], [], [reason, *also], []]
        rig.machine.fault(2, "clear")
        assert await reasons(2) == []
    rig.machine.set_fabric(False)
    assert await reasons(0) == ["FabricStarting"]


async def test_only_a_failed_remap_outlasts_a_boot(build):
    rig = build("h100-80gb:4")
    reasons = await watch(rig)
    for kind in SIGNALS:
        rig.machine.fault(0, kind)
    rig.machine.boot()
    assert await reasons(0) == ["RowRemapFailed"]


async def test_an_older_card_retires_pages(build):
    rig = build("t4:1")
    rig.machine.fault(0, "remap-pending")
    assert (await telemetry.read_health(rig.nvml, rig.addresses[0])).remap_pending


async def test_a_lost_card_is_reported_and_does_not_take_its_bridged_neighbour(build):
    rig = build("a30:2")
    reasons, events = await watch(rig), await listen(rig)
    rig.machine.fault(1, "lost")
    await until(lambda: events)
    assert events == [DriverEvent(rig.addresses[1], 79)]
    assert await reasons(0) == []
    with pytest.raises(NvmlError, match="lost"):
        await reasons(1)


async def test_events_name_their_card_and_slice(build):
    rig = build("h100-80gb:2")
    slices = rig.machine.partition(1, ["3g.40gb", "1g.10gb"])
    events = await listen(rig)
    rig.machine.fault(0, "ecc")
    rig.machine.fault_slice(1, slices[0], 31)
    rig.machine.fault_slice(1, slices[1], 31)
    await until(lambda: len(events) == 4)
    assert events[:2] == [DriverEvent(rig.addresses[0]), DriverEvent(rig.addresses[0], 48)]
    assert {(e.address, e.xid, e.compute_instance) for e in events[2:]} == {
        (rig.addresses[1], 31, 0)
    }
    assert len({event.gpu_instance for event in events[2:]} - {None}) == 2


async def test_closing_releases_the_cards_and_the_next_child_listens_again(build):
    rig = build("t4:1")
    await listen(rig)
    await rig.close()
    rig.machine.reset(0)  # refuses a card that is held
    events = await listen(rig)
    await telemetry.listen(rig.nvml, rig.addresses)
    rig.machine.fault(0, "xid", 13)
    rig.machine.fault(0, "xid", 31)
    await until(lambda: len(events) >= 2)
    assert [event.xid for event in events] == [13, 31]


async def test_a_child_that_is_killed_is_known_to_be_deaf(build):
    rig = build("t4:1")
    events = await listen(rig)
    rig.nvml._process.kill()
    await until(lambda: not rig.nvml.listening)
    await telemetry.listen(rig.nvml, rig.addresses)
    rig.machine.fault(0, "xid", 119)
    await until(lambda: len(events) == 2)
    assert events == [DriverEvent(""), DriverEvent(rig.addresses[0], 119)]


async def test_a_wait_that_fails_asks_for_a_look_at_every_card(build):
    rig = build("t4:1")
    rig.machine.fail_call("nvmlEventSetWait", 15, times=2)
    events = await listen(rig)
    rig.machine.fault(0, "xid", 79)
    await until(lambda: len(events) == 2)
    assert events == [DriverEvent(""), DriverEvent(rig.addresses[0], 79)]
