import asyncio
import json
import logging
import threading
import traceback

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuyard.api.providers.aks import Aks
from gpuyard.clouds.aks import arm, failures
from gpuyard.clouds.provider import Cause, CloudError
from gpuyard.errors import UsageError
from tests.clouds.aks import PLACE, catalog
from tests.clouds.aks.server import Request


def nested(code, message="."):
    inner = {"code": "Wrapper", "message": "See below.", "details": [{"code": code}]}
    inner["details"][0]["message"] = message
    return {"error": {"code": "InvalidTemplateDeployment", "details": [inner]}}


@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [
        (400, nested("OverconstrainedZonalAllocationRequest"), Cause.STOCK_OUT),
        (409, nested("SkuNotAvailable"), Cause.STOCK_OUT),
        (409, nested("OperationNotAllowed", "exceeding approved NC Cores quota"), Cause.QUOTA),
        (400, {"code": "VMSSError", "message": 'Code="AllocationFailed"'}, Cause.STOCK_OUT),
        (400, {"code": "OperationNotAllowed", "message": "operation is in progress"}, Cause.BUSY),
        (409, {"code": "Conflict"}, Cause.BUSY),
        (409, nested("ScopeLocked"), Cause.OTHER),
        (403, nested("LinkedAuthorizationFailed"), Cause.DENIED),
        (503, None, Cause.BUSY),
        (400, nested("SubnetIsFull"), Cause.OTHER),
        (400, nested("ErrCode_InsufficientVCPUQuota"), Cause.QUOTA),
        (400, {"code": "Failed", "message": "Code: Failed; SubCode: QuotaExceeded"}, Cause.QUOTA),
        # A message can quote any text of the user's, such as a label or a policy's name.
        (400, nested("InvalidParameter", "Bad label team=QuotaExceeded"), Cause.OTHER),
        (403, nested("RequestDisallowedByPolicy", "No exceeding approved GPU quota"), Cause.DENIED),
        (409, {"code": "Conflict", "message": "Agent pool ScopeLocked is busy"}, Cause.BUSY),
    ],
)
def test_the_cause_is_found_however_it_is_wrapped(status, body, cause):
    assert failures.error_from_response("grow", status, body).cause is cause


@given(
    st.recursive(
        st.none() | st.integers() | st.text(),
        lambda inner: (
            st.lists(inner)
            | st.dictionaries(st.sampled_from(["error", "code", "message", "details"]), inner)
        ),
        max_leaves=8,
    )
)
def test_any_answer_makes_one_short_line(body):
    message = failures.error_from_response("grow", 400, body).message
    assert "\n" not in message
    assert len(message) < 700


def test_what_looks_like_a_credential_is_cut_from_a_message():
    body = nested("Odd", "Bearer s3cret, eyJs3cret.s3cret.s3cret and ?sv=1&sig=s3cret&se=2")
    assert "s3cret" not in str(failures.error_from_response("grow", 400, body))


async def test_a_refused_token_is_in_no_message_or_log(provider, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv(arm.TOKEN, token := "expired-" + "s3cret")
    with pytest.raises(CloudError, match="az login") as raised:
        await provider().groups()
    assert raised.value.cause is Cause.DENIED
    assert token not in caplog.text + "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("endpoint", "token"),
    [
        ("http://azure.invalid:80", "dummy"),
        ("http://127.0.0.1:80@azure.invalid", "dummy"),
        ("http://127.0.0.1.invalid:80", "dummy"),
        ("http://127.0.0.1:80", ""),
        ("", "dummy"),
    ],
)
def test_the_static_token_is_only_for_loopback(monkeypatch, endpoint, token):
    monkeypatch.setenv(arm.ENDPOINT, endpoint)
    monkeypatch.setenv(arm.TOKEN, token)
    with pytest.raises(UsageError, match="Unset both"):
        arm.Arm(Aks(**PLACE))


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
