import asyncio
import subprocess
import sys

import aiohttp
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from gpuyard.errors import UsageError
from gpuyard.kube import errors, kinds, transport
from gpuyard.kube.client import Client, retry_on_conflict
from gpuyard.kube.connection import Connection
from gpuyard.kube.objects import Node
from tests.memory import builders
from tests.unit.kube.scripted import node, page, status, stream


async def test_waits_as_long_as_a_busy_server_asks(server, client, monkeypatch):
    pauses = []

    async def sleep(seconds):
        pauses.append(seconds)

    server.answer(status(429, Retry_After="7"), status(429, Retry_After="soon"), page(node("a")))
    with monkeypatch.context() as patch:
        patch.setattr("gpuyard.kube.transport.asyncio.sleep", sleep)
        assert len(await client.list(kinds.NODE, Node)) == 1
    assert pauses == [7, 1]


async def test_does_not_start_a_wait_that_would_pass_the_deadline(server, client):
    server.answer(status(429, Retry_After="3600"))
    with pytest.raises(errors.TooManyRequests):
        await client.get(kinds.NODE, "a", Node)


async def test_does_not_repeat_a_refused_eviction(server, client):
    server.answer(status(429, "the budget says no", Retry_After="0"), web.json_response({}))
    with pytest.raises(errors.TooManyRequests, match="the budget says no"):
        await client.evict("pod", namespace="default")


@pytest.mark.parametrize("answers", [[], [stream(b"{", then="hang")]], ids=["head", "body"])
async def test_a_silent_server_runs_into_the_deadline(server, answers):
    server.answer(*answers)
    async with Client(server.connection(), deadline=0.2) as client:
        with pytest.raises(errors.Unreachable, match="did not answer in time"):
            await client.get(kinds.NODE, "a", Node)


async def test_names_the_address_of_a_server_that_is_not_there(server, client):
    await server.stop()
    with pytest.raises(errors.Unreachable, match=f":{server.port}: .*Connection refused") as caught:
        await client.version()
    assert "cluster is running" in caught.value.next_step


async def test_renews_refused_credentials_once(server):
    server.answer(status(401), status(401))
    connection = server.connection(lambda refused: "new" if refused else "old")
    async with Client(connection) as client:
        with pytest.raises(errors.Unauthorized, match="log in"):
            await client.version()
    sent = [each.headers["Authorization"] for each in server.requests]
    assert sent == ["Bearer old", "Bearer new"]


async def test_a_slow_login_after_a_refusal_does_not_count_against_the_deadline(
    server, virtual_clock
):
    plain = server.connection()

    async def credentials(refused):
        await asyncio.sleep(100 if refused else 0)
        return await plain.credentials(refused)

    server.answer(status(401), page(node("a")))
    async with Client(Connection(plain.server, credentials)) as client:
        assert await client.list(kinds.NODE, Node)


async def test_a_conflict_is_retried_ten_times_and_absence_is_no_error_on_request(api_server):
    client = api_server.client()
    api_server.add(builders.node("a"))
    api_server.unserved.add(kinds.MACHINE)
    assert await client.get_or_none(kinds.NODE, "b", Node) is None
    assert await client.list_or_empty(kinds.MACHINE, dict) == []
    with api_server.fail(403), pytest.raises(errors.Forbidden):
        await client.list_or_empty(kinds.NODE, Node)
    api_server.fail(409, "patch", times=19)
    with pytest.raises(errors.Conflict):
        await retry_on_conflict(lambda: client.patch(kinds.NODE, "a", {}))
    assert await retry_on_conflict(lambda: client.patch(kinds.NODE, "a", {}))
    assert len(api_server.calls("patch")) == 20


async def test_a_token_cannot_add_headers(server):
    async with Client(server.connection(lambda refused: "a\r\nX: y")) as client:
        with pytest.raises(errors.KubeError, match="token holds characters"):
            await client.version()
    assert not server.requests


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        ({"status": 502, "text": "<h1>Bad\nGateway</h1>"}, r"Bad Gateway</h1> \(HTTP 502\)"),
        ({"status": 302, "headers": {"Location": "/login"}}, "HTTP 302"),
        ({"status": 200, "text": "Welcome"}, "that of a Kubernetes API server"),
    ],
)
async def test_explains_an_answer_that_is_not_from_kubernetes(server, client, answer, said):
    server.answer(web.Response(**answer))
    with pytest.raises(errors.KubeError, match=said):
        await client.version()


@pytest.mark.parametrize("name", ["", ".", "..", "a/status"])
async def test_a_name_cannot_address_something_else(server, client, name):
    with pytest.raises(UsageError):
        await client.delete(kinds.NODE, name)
    assert not server.requests


async def test_a_name_stays_one_part_of_the_path(server, client):
    server.answer(web.json_response({}))
    await client.get(kinds.NODE, "a?b#c%2Fd", Node)
    assert server.requests[0].raw_path == "/api/v1/nodes/a%3Fb%23c%252Fd"


async def framed(chunks):
    async def source():
        for chunk in chunks:
            yield chunk

    return [line async for line in transport.lines(source())]


@given(st.lists(st.text("a{\r\u0085\u2028é").map(lambda text: f"<{text}>".encode())), st.data())
def test_framing_does_not_depend_on_where_chunks_end(lines, data):
    whole = b"".join(line + b"\n" for line in lines)
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(whole))))), len(whole)]
    assert asyncio.run(framed(map(whole.__getitem__, map(slice, cuts, cuts[1:])))) == lines


async def test_refuses_a_line_that_never_ends():
    with pytest.raises(aiohttp.ClientPayloadError, match="over 64 MiB"):
        await framed(iter(lambda: b"x" * (1 << 20), None))


def test_outside_a_pod_there_is_no_service_account(monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    with pytest.raises(errors.KubeError, match="runs in a pod"):
        Connection.in_cluster()


def test_what_the_agent_imports_brings_nothing_heavy():
    code = "import sys, gpuyard.kube.informer, gpuyard.kube.events; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "aiohttp" in loaded
    assert not loaded & {"yaml", "rich", "click", "aiohttp.web"}


@pytest.mark.parametrize(("cached", "version"), [(False, None), (True, "0")])
async def test_takes_the_servers_cache_only_when_asked(server, client, cached, version):
    server.answer(page(node("a"), more="next"), page(node("b")))
    assert len(await client.list(kinds.NODE, Node, cached=cached)) == 2
    # The server refuses a version beside a token to continue from.
    asked = [(it.query.get("resourceVersion"), it.query.get("continue")) for it in server.requests]
    assert asked == [(version, None), (None, "next")]
