import asyncio
import json
import logging
import threading
import traceback

import pytest

from gpuyard.clouds.aks import arm
from gpuyard.clouds.provider import Cause, CloudError
from tests.clouds.aks import catalog
from tests.clouds.aks.server import Request

pytestmark = pytest.mark.integration


async def test_a_refused_token_is_in_no_message_or_log(provider, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv(arm.TOKEN, token := "expired-" + "s3cret")
    with pytest.raises(CloudError, match="az login") as raised:
        await provider().groups()
    assert raised.value.cause is Cause.DENIED
    assert token not in caplog.text + "".join(traceback.format_exception(raised.value))


async def test_a_short_retry_after_is_sat_out_and_a_long_one_stops_all_calls(rig, provider):
    pool = provider()
    rig.throttle(2)
    assert await pool.groups() == []
    assert len(rig.server.requests) == 3
    rig.server.retry_after = "600"
    rig.throttle(1)
    for _ in range(2):
        with pytest.raises(CloudError) as raised:
            await pool.groups()
        assert raised.value.cause is Cause.BUSY
    assert len(rig.server.requests) == 4


async def test_a_call_that_hangs_holds_up_no_loop_and_ends_as_busy(rig, provider, monkeypatch):
    monkeypatch.setattr(arm, "_CALL_SECONDS", 0.05)
    release, answered = threading.Event(), threading.Event()
    rig.server.before = lambda request: (release.wait(60), answered.set())
    with pytest.raises(CloudError, match="did not answer") as raised:
        await provider().groups()
    assert raised.value.cause is Cause.BUSY
    assert not answered.is_set()
    release.set()
    await asyncio.to_thread(answered.wait, 60)


def lacks(ours, theirs, path=""):
    """The places where `theirs` has a field that `ours` has not, or has in another type."""
    if type(ours) is not type(theirs):
        return [path]
    if isinstance(theirs, dict):
        return [p for key in theirs for p in lacks(ours.get(key), theirs[key], f"{path}.{key}")]
    return lacks(ours[0], theirs[0], f"{path}[]") if isinstance(theirs, list) else []


def test_the_stand_in_answers_in_the_shape_of_the_specs_examples(rig, shared):
    def replay(name, method, path, status, body=None):
        example = json.loads((shared / f"data/azure-rest-api-specs/{name}.json").read_text())
        if method == "PUT":
            body = example["parameters"]["parameters"]
            body["properties"]["vmSize"] = catalog.T4
        headers = {"authorization": f"Bearer {rig.env[arm.TOKEN]}"}
        url = f"{catalog.CLUSTER_ID}/agentPools/{path}"
        got = rig.server.answer(Request(method, url, {"api-version": "1"}, headers, body))
        expected = example["responses"][str(status)]
        assert got[0] == status
        assert not lacks(got[1], expected.get("body"))
        assert set(expected.get("headers", ())) <= {each.lower() for each in got[2]}
        return got[1], expected.get("body")

    ours, theirs = replay("AgentPoolsCreate_Spot", "PUT", "agentpool1", 201)
    assert (ours["id"], ours["properties"]["provisioningState"]) == (theirs["id"], "Creating")
    replay("AgentPoolsCreate_Spot", "PUT", "agentpool1", 200)
    replay("AgentPoolsGet", "GET", "agentpool1", 200)
    machines, _ = replay("MachineList", "GET", "agentpool1/machines", 200)
    names = {"machineNames": [each["name"] for each in machines["value"]]}
    replay("AgentPoolsDeleteMachines", "POST", "agentpool1/deleteMachines", 202, names)
    replay("AgentPoolsDelete", "DELETE", "agentpool1", 202)
    replay("AgentPoolsDelete", "DELETE", "agentpool1", 204)
