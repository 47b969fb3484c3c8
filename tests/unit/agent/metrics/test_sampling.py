import asyncio
import gc
import tracemalloc

import pytest
from msgspec.structs import replace

from gpuyard.api.gpunode import LayoutStatus
from gpuyard.model import problems

pytestmark = pytest.mark.integration

TEMPERATURE = "DCGM_FI_DEV_GPU_TEMP"


def count_calls(node):
    calls, call = [], node.rig.nvml.call

    def counted(into, function, address, **options):
        calls.append(address)
        return call(into, function, address, **options)

    node.rig.nvml.call = counted
    return calls


@pytest.mark.parametrize(("scrape_every", "readings"), [(2, 60), (30, 12), (None, 2)])
async def test_cards_are_read_as_often_as_anyone_looks(start, scrape_every, readings):
    node = await start("t4:1")
    calls = count_calls(node)
    for node.seconds_passed in range(0, 240, 2):
        if node.seconds_passed == 120:
            calls.clear()
        if scrape_every and node.seconds_passed % scrape_every == 0:
            node.metrics.render(True)
        await node.metrics.refresh()
    assert len(calls) == readings


async def test_a_scrape_does_not_wait_for_a_card_that_hangs(start):
    node = await start("t4:1")
    await node.after()
    node.machine.fault(0, "hang")
    calls = count_calls(node)
    stuck = asyncio.create_task(node.after())
    await asyncio.sleep(0)
    assert calls
    assert node.scrape().values(TEMPERATURE) == [34]
    assert not stuck.done()

    # The agent lets go of the driver meanwhile, and the reading must not take it again.
    await node.rig.close()
    await stuck
    node.machine.reset(0)
    assert not (await node.after(91)).find(TEMPERATURE)
    node.machine.reset(0)


async def test_a_lost_card_loses_only_its_own_figures(start):
    node = await start("t4:2")
    await node.after()
    node.machine.fault(0, "lost")
    scrape = await node.after()
    assert scrape.by("gpu", TEMPERATURE).keys() == {"1"}
    assert scrape.by("gpu", "gpuyard_gpu_healthy").keys() == {"0", "1"}
    node.machine.fault(0, "clear")
    assert (await node.after()).by("gpu", TEMPERATURE).keys() == {"0", "1"}


async def test_a_card_known_to_hang_and_a_released_driver_are_left_alone(start):
    node = await start("t4:2")
    calls, hardware = count_calls(node), node.view.hardware
    hung = replace(hardware.cards[0], problem=problems.hung(node.rig.addresses[0], 5))
    node.change(hardware=replace(hardware, cards=(hung, hardware.cards[1])))
    assert (await node.after()).by("gpu", "gpuyard_gpu_healthy") == {"0": 0, "1": 1}
    node.change(hardware=replace(hardware, driver=None))
    scrape = await node.after()
    assert calls == node.rig.addresses[1:]
    assert scrape.values("gpuyard_driver_ready") == [0]
    assert not scrape.find(TEMPERATURE)


async def test_pods_that_come_and_go_leave_nothing_behind(start):
    node = await start("t4:1")

    async def churn(pods):
        for number in pods:
            node.change(holders=[])
            node.hold(f"team/job-{number}", node.machine.uuids[0])
            node.seconds_passed += 2
            await node.metrics.refresh()
            node.metrics.render(True)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before, after = await churn(range(50)), await churn(range(50, 350))
    finally:
        tracemalloc.stop()
    assert after - before < 10_000


async def test_a_card_with_mig_on_reports_its_slices_and_the_node_its_layout(start):
    node = await start("h100-80gb:3")
    node.machine.partition(0, [])
    node.machine.partition(1, ["3g.40gb", "1g.10gb"])
    await node.scan()
    scrape = await node.after()
    assert scrape.by("gpu", "gpuyard_mig_slices") == {"0": 0, "1": 2}
    assert not scrape.find("gpuyard_layout_info")
    node.change(layout=LayoutStatus(name='a "b"', state="failed"))
    assert (await node.after()).by("layout", "gpuyard_layout_info") == {'a "b"': 1}
