"""The informer, against scripted faults and on the in-memory API server."""

import asyncio
import math

import pytest

from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.informer import Informer
from gpuyard.kube.objects import Node
from tests.memory import builders
from tests.memory.tasks import running, settle
from tests.unit.kube.scripted import event, node, page, status, stream, until

BROKEN = {"spec": {"unschedulable": "perhaps"}}


@pytest.fixture
def changes():
    return []


@pytest.fixture
async def informer(client, changes):
    informer = Informer(client, kinds.NODE, Node, on_change=changes.append)
    task = asyncio.create_task(informer.run())
    yield informer
    assert not task.done(), task.exception()
    task.cancel()
    await asyncio.wait([task])


def labels(informer):
    return {each.metadata.name: each.metadata.labels for each in informer.values()}


async def test_shows_nothing_until_the_last_page_then_watches_from_its_version(server, informer):
    server.answer(page(node("a"), version="7", more="next"))
    assert (await server.request(1)).query["continue"] == "next"
    assert (informer.synced.is_set(), informer.values()) == (False, [])

    server.answer(page(node("b"), version="7"))
    watch = (await server.request(2)).query
    assert (informer.synced.is_set(), labels(informer)) == (True, {"a": {}, "b": {}})
    assert (watch["resourceVersion"], watch["allowWatchBookmarks"]) == ("7", "true")
    assert int(watch["timeoutSeconds"]) > 0


async def test_resumes_from_a_bookmark_without_listing(server, informer, changes):
    server.answer(page(), stream(event("BOOKMARK", {"metadata": {"resourceVersion": "42"}})))
    assert (await server.request(2)).query["resourceVersion"] == "42"
    assert (informer.values(), changes) == ([], [])


@pytest.mark.parametrize(
    "ending",
    [
        pytest.param(lambda: status(410), id="410 as the status"),
        pytest.param(lambda: stream(event("ERROR", {"code": 410})), id="410 in the stream"),
        pytest.param(lambda: stream(event("ERROR", {"code": 500})), id="500 in the stream"),
        pytest.param(lambda: stream(b"<html>\n"), id="not JSON"),
    ],
)
async def test_replaces_its_contents_when_a_watch_cannot_go_on(server, informer, changes, ending):
    server.answer(page(node("same"), node("edited"), node("deleted")), ending())
    assert "watch" not in (await server.request(2)).query
    changes.clear()

    server.answer(page(node("same", "8"), node("edited", "9", x="y"), node("new"), version="9"))
    assert (await server.request(3)).query["resourceVersion"] == "9"
    assert labels(informer) == {"same": {}, "edited": {"x": "y"}, "new": {}}
    assert sorted(changes) == ["deleted", "edited", "new"]


async def test_starts_a_list_again_when_it_expires_between_pages(server, informer):
    server.answer(page(node("stale"), more="next"), status(410), page(node("fresh")))
    await until(informer.synced.is_set)
    assert server.requests[2].query.get("continue") is None
    assert list(labels(informer)) == ["fresh"]


@pytest.mark.parametrize("then", ["end", "drop"])
async def test_resumes_after_the_last_whole_event_of_a_cut_stream(server, informer, then):
    cut = event("ADDED", node("b", "3"))[:-9]
    server.answer(page(), stream(event("ADDED", node("a", "2")), cut, then=then))
    assert (await server.request(2)).query["resourceVersion"] == "2"
    assert list(labels(informer)) == ["a"]


async def test_gives_up_on_a_stream_that_outlasts_its_timeout(api_server):
    informer = Informer(api_server.client(), kinds.NODE, Node)
    with api_server.stalled_watches():
        async with running(informer.run()):
            await asyncio.sleep(331)
    first, second = api_server.calls("watch")
    assert first.query["resourceVersion"] == second.query["resourceVersion"]
    assert len(api_server.calls("list")) == 1


async def test_keeps_its_contents_while_the_server_is_away_and_resumes(server, informer, caplog):
    server.answer(page(node("a"), version="5"), stream(then="hang"))
    await server.request(1)
    await server.stop()
    await until(lambda: "Connection refused" in caplog.text)
    assert list(labels(informer)) == ["a"]

    server.answer(stream(event("DELETED", node("a", "6")), then="hang"))
    await server.start()
    await until(lambda: not informer.values())
    assert server.requests[-1].query["resourceVersion"] == "5"


async def test_complains_once_about_a_refusal_that_repeats(server, informer, caplog):
    server.answer(status(403, "not yet"), status(403, "not yet"), page())
    await until(informer.synced.is_set)
    assert caplog.text.count("not yet") == 1


async def test_pauses_are_jittered_and_grow_only_while_the_server_refuses(monkeypatch, server):
    async def pauses(count):
        taken = []

        async def sleep(seconds):
            taken.append(seconds)
            if len(taken) == count:
                raise InterruptedError

        async with Client(server.connection()) as client:
            with monkeypatch.context() as patch, pytest.raises(InterruptedError):  # noqa: PT012
                patch.setattr("gpuyard.kube.informer.asyncio.sleep", sleep)
                await Informer(client, kinds.NODE, Node).run()
        return taken

    server.answer(*(status(503) for _ in range(150)))
    refused = await pauses(150)
    await server.stop()
    away = await pauses(150)
    assert max(refused[:10]) <= 1 < max(refused[100:]) <= 10
    assert max(away) <= 1
    assert len({round(each, 1) for each in away}) > 3


async def test_reads_long_lines_that_hold_unicode_line_breaks(server, informer):
    text = "a\u0085b\u2028c" * 300_000
    server.answer(page(), stream(event("ADDED", node("a", text=text)), then="hang"))
    await until(informer.values)
    assert labels(informer) == {"a": {"text": text}}


async def test_a_bad_object_keeps_its_last_good_value_and_hides_no_other(server, informer, caplog):
    server.answer(
        page(node("a", was="good"), node("never-good") | BROKEN),
        stream(
            event("MODIFIED", node("a", "2") | BROKEN),
            event("ADDED", node("b", "3")),
            event("ERROR", {"code": 410}),
        ),
    )
    await server.request(2)
    assert labels(informer) == {"a": {"was": "good"}, "b": {}}
    assert "Ignoring Node never-good" in caplog.text

    server.answer(page(node("a", "2") | BROKEN))
    await server.request(3)
    assert labels(informer) == {"a": {"was": "good"}}

    server.answer(stream(event("DELETED", node("a", "4") | BROKEN), then="hang"))
    await until(lambda: not informer.values())


async def test_a_heartbeat_is_not_a_change(server, informer, changes):
    def beating(version):
        ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": version}
        return node("a", version) | {"status": {"conditions": [ready]}}

    server.answer(page(beating("1")), stream(event("MODIFIED", beating("2"))))
    await server.request(2)
    assert changes == ["a"]
    assert informer.get("a").metadata.resource_version == "2"


async def test_an_error_in_the_callback_affects_no_other_key(api_server, caplog):
    seen = []

    def on_change(key):
        seen.append(key)
        if key.startswith("bad"):
            raise ZeroDivisionError

    api_server.add(builders.node("bad-listed"), builders.node("good-listed"))
    informer = Informer(api_server.client(), kinds.NODE, Node, on_change=on_change)
    async with running(informer.run()):
        await settle()
        api_server.add(builders.node("bad-watched"), builders.node("good-watched"))
        await settle()
    assert seen == ["bad-listed", "good-listed", "bad-watched", "good-watched"]
    assert [each.exc_info[0] for each in caplog.records] == [ZeroDivisionError] * 2


async def test_is_stale_and_ages_while_the_watch_is_refused(api_server):
    informer = Informer(api_server.client(), kinds.NODE, Node)
    assert (informer.stale, informer.age) == (True, math.inf)
    async with running(informer.run()):
        await asyncio.sleep(1000)
        assert not informer.stale
        assert informer.age <= 300
        with api_server.fail(429, "watch"):
            api_server.end_watches()
            await asyncio.sleep(6)
            assert (informer.synced.is_set(), informer.stale) == (True, True)
            await asyncio.sleep(600)
            assert (informer.stale, informer.age >= 600) == (True, True)
        await asyncio.sleep(11)
        assert (informer.stale, informer.age <= 11) == (False, True)
