"""The placeholder pods that the controller keeps for an agent's withdrawals."""

import asyncio

import pytest

from gpuyard.api import names
from gpuyard.controller.placeholder.controller import MAX_PER_NODE, PlaceholderController
from gpuyard.kube import kinds
from tests.memory import builders
from tests.memory.tasks import settle
from tests.unit.controller.single import controller_running

HERE = {"namespace": names.NAMESPACE}


@pytest.fixture
async def withdraw(api_server, virtual_clock):
    """Writes a node's withdrawals, as its agent would, and lets the controller react."""

    async def withdraw(*withdrawals, node="a"):
        api_server.patch(kinds.GPU_NODE, node, {"status": {"withdrawals": withdrawals}})
        await settle()

    api_server.add(*builders.gpu_machine("a", "t4"), *builders.gpu_machine("b", "t4"))
    async with controller_running(PlaceholderController, api_server, virtual_clock):
        yield withdraw


def withdrawal(id, resource=names.GPU_RESOURCE, count=1):
    return {"id": id, "resource": resource, "count": count}


def placeholders(api_server):
    """The pods' metadata, by the ID of their withdrawal."""
    found = api_server.objects(kinds.POD, labels=names.PLACEHOLDER_LABEL)
    return {each["metadata"]["labels"][names.PLACEHOLDER_LABEL]: each["metadata"] for each in found}


async def test_an_invalid_withdrawal_gets_an_event_and_no_pod(api_server, withdraw):
    invalid = withdrawal("c", "cpu"), withdrawal("d e"), withdrawal("f", count=0)
    await withdraw(*invalid, withdrawal("good"))
    assert list(placeholders(api_server)) == ["good"]
    assert len(api_server.events("BadWithdrawal", about="a")) == 3


async def test_a_node_gets_only_so_many_placeholders_and_the_rest_wait(api_server, withdraw):
    ids = [f"{number:03}" for number in range(200)]
    await withdraw(*map(withdrawal, ids))
    assert sorted(placeholders(api_server)) == ids[:MAX_PER_NODE]
    await withdraw(*map(withdrawal, ids[1:]))
    assert sorted(placeholders(api_server)) == ids[1 : MAX_PER_NODE + 1]


@pytest.mark.parametrize("end", ["fails", "is deleted"])
async def test_a_placeholder_that_ends_is_replaced(api_server, withdraw, end):
    await withdraw(withdrawal("w"))
    first = placeholders(api_server)["w"]
    if end == "fails":
        api_server.patch(kinds.POD, first["name"], {"status": {"phase": "Failed"}}, **HERE)
    else:
        api_server.delete(kinds.POD, first["name"], **HERE)
    await asyncio.sleep(1)
    assert placeholders(api_server)["w"]["uid"] != first["uid"]


async def test_a_refused_placeholder_is_reported_and_tried_again(api_server, withdraw):
    with api_server.fail(403, "create", kinds.POD):
        await withdraw(withdrawal("w"))
        await asyncio.sleep(60)
    assert len(api_server.events("PlaceholderRefused", about="a")) == 1
    await asyncio.sleep(31)
    assert list(placeholders(api_server)) == ["w"]


async def test_a_node_that_keeps_asking_is_rate_limited_and_delays_no_other(api_server, withdraw):
    for number in range(100):
        await withdraw(withdrawal(f"w{number}"))
    assert len(api_server.calls("create", kinds.POD)) == 64
    await withdraw(withdrawal("other"), node="b")
    api_server.delete(kinds.GPU_NODE, "a")
    await settle()
    api_server.add(builders.gpu_node("a", "t4"))
    await withdraw(withdrawal("with-a-new-gpunode"))
    assert list(placeholders(api_server)) == ["other"]
    await asyncio.sleep(0.5)
    assert "with-a-new-gpunode" in placeholders(api_server)
