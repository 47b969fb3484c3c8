"""Which Events the Recorder posts, and which it leaves out."""

import asyncio
import logging

import pytest

from gpuyard.kube import kinds
from gpuyard.kube.events import Recorder
from gpuyard.kube.objects import Meta


@pytest.fixture
def record(api_server, virtual_clock):
    recorder = Recorder(api_server.client(), "test", virtual_clock)

    def record(message="It fell off.", name="a", generation=1, **options):
        metadata = Meta(name=name, generation=generation)
        return recorder.record(kinds.NODE, metadata, "GpuLost", message, **options)

    return record


async def test_a_repeat_is_left_out_for_ten_minutes_even_while_the_first_is_under_way(
    api_server, record
):
    api_server.latency = 1
    await asyncio.gather(record(), record())
    await asyncio.sleep(590)
    assert await record()
    assert len(api_server.events()) == 1
    await asyncio.sleep(10)
    await record()
    assert len(api_server.events()) == 2


@pytest.mark.parametrize(
    "change", [{"message": "Other."}, {"name": "b"}, {"generation": 2}, {"deduplicate": False}]
)
async def test_anything_but_a_repeat_is_posted(api_server, record, change):
    await record()
    await record(**change)
    assert len(api_server.events()) == 2


async def test_a_failed_post_is_tried_again_by_the_next_call_and_logged_once(
    api_server, record, caplog
):
    api_server.fail(403, "create", kinds.EVENT, times=2)
    assert [await record(warning=True) for _ in range(4)] == [False, False, True, True]
    assert len(api_server.events()) == 1
    assert [each.levelno for each in caplog.records] == [logging.WARNING] * 2
    assert "GpuLost: It fell off." in caplog.text


async def test_a_cancelled_post_is_tried_again(api_server, record):
    api_server.fail(None, "create", kinds.EVENT, times=1)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(record(), 1)
    await record()
    assert len(api_server.events()) == 1
