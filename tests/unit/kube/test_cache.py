import asyncio

import pytest

from gpuyard.kube import client as client_module
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.informer import Informer
from gpuyard.kube.objects import Node
from tests.unit.kube.scripted import event, node, page, status, stream, until

BROKEN = {"spec": {"unschedulable": "perhaps"}}


@pytest.fixture
def changes():
    return []


@pytest.fixture
async def cache(client, changes):
    cache = Informer(client, kinds.NODE, Node, on_change=changes.append)
    task = asyncio.create_task(cache.run())
    yield cache
    assert not task.done(), task.exception()
    task.cancel()
    await asyncio.wait([task])


def labels(cache):
    return {each.metadata.name: each.metadata.labels for each in cache.values()}


async def test_shows_nothing_until_the_last_page_then_watches_from_its_version(server, cache):
    server.answer(page(node("a"), version="7", more="next"))
    assert (await server.request(1)).query["continue"] == "next"
    assert (cache.synced.is_set(), cache.values()) == (False, [])

    server.answer(page(node("b"), version="7"))
    watch = (await server.request(2)).query
    assert (cache.synced.is_set(), labels(cache)) == (True, {"a": {}, "b": {}})
    assert (watch["resourceVersion"], watch["allowWatchBookmarks"]) == ("7", "true")
    assert int(watch["timeoutSeconds"]) > 0


async def test_resumes_from_a_bookmark_without_listing(server, cache, changes):
    server.answer(page(), stream(event("BOOKMARK", {"metadata": {"resourceVersion": "42"}})))
    assert (await server.request(2)).query["resourceVersion"] == "42"
    assert (cache.values(), changes) == ([], [])


@pytest.mark.parametrize(
    "ending",
    [
        pytest.param(lambda: status(410), id="410 as the status"),
        pytest.param(lambda: stream(event("ERROR", {"code": 410})), id="410 in the stream"),
        pytest.param(lambda: stream(event("ERROR", {"code": 500})), id="500 in the stream"),
        pytest.param(lambda: stream(b"<html>\n"), id="not JSON"),
    ],
)
async def test_replaces_its_contents_when_a_watch_cannot_go_on(server, cache, changes, ending):
    server.answer(page(node("same"), node("edited"), node("deleted")), ending())
    assert "watch" not in (await server.request(2)).query
    changes.clear()

    server.answer(page(node("same", "8"), node("edited", "9", x="y"), node("new"), version="9"))
    assert (await server.request(3)).query["resourceVersion"] == "9"
    assert labels(cache) == {"same": {}, "edited": {"x": "y"}, "new": {}}
    assert sorted(changes) == ["deleted", "edited", "new"]


async def test_starts_a_list_again_when_it_expires_between_pages(server, cache):
    server.answer(page(node("stale"), more="next"), status(410), page(node("fresh")))
    await until(cache.synced.is_set)
    assert server.requests[2].query.get("continue") is None
    assert list(labels(cache)) == ["fresh"]


@pytest.mark.parametrize("then", ["end", "drop"])
async def test_resumes_after_the_last_whole_event_of_a_cut_stream(server, cache, then):
    cut = event("ADDED", node("b", "3"))[:-9]
    server.answer(page(), stream(event("ADDED", node("a", "2")), cut, then=then))
    assert (await server.request(2)).query["resourceVersion"] == "2"
    assert list(labels(cache)) == ["a"]


async def test_gives_up_on_a_stream_that_outlasts_its_timeout(server, monkeypatch):
    monkeypatch.setattr(client_module, "_WATCH_SECONDS", (0, 0))
    server.answer(page(version="5"), stream(then="hang"))
    async with Client(server.connection(), deadline=1) as client, asyncio.TaskGroup() as tasks:
        task = tasks.create_task(Informer(client, kinds.NODE, Node).run())
        assert (await server.request(2)).query["resourceVersion"] == "5"
        task.cancel()


async def test_keeps_its_contents_while_the_server_is_away_and_resumes(server, cache, caplog):
    server.answer(page(node("a"), version="5"), stream(then="hang"))
    await server.request(1)
    await server.stop()
    await until(lambda: "Connection refused" in caplog.text)
    assert list(labels(cache)) == ["a"]

    server.answer(stream(event("DELETED", node("a", "6")), then="hang"))
    await server.start()
    await until(lambda: not cache.values())
    assert server.requests[-1].query["resourceVersion"] == "5"


async def test_complains_once_about_a_refusal_that_repeats(server, cache, caplog):
    server.answer(status(403, "not yet"), status(403, "not yet"), page())
    await until(cache.synced.is_set)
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


async def test_reads_long_lines_that_hold_unicode_line_breaks(server, cache):
    text = "a\u0085b\u2028c" * 300_000
    server.answer(page(), stream(event("ADDED", node("a", text=text)), then="hang"))
    await until(cache.values)
    assert labels(cache) == {"a": {"text": text}}


async def test_a_bad_object_keeps_its_last_good_value_and_hides_no_other(server, cache, caplog):
    server.answer(
        page(node("a", was="good"), node("never-good") | BROKEN),
        stream(
            event("MODIFIED", node("a", "2") | BROKEN),
            event("ADDED", node("b", "3")),
            event("ERROR", {"code": 410}),
        ),
    )
    await server.request(2)
    assert labels(cache) == {"a": {"was": "good"}, "b": {}}
    assert "Ignoring Node never-good" in caplog.text

    server.answer(page(node("a", "2") | BROKEN))
    await server.request(3)
    assert labels(cache) == {"a": {"was": "good"}}

    server.answer(stream(event("DELETED", node("a", "4") | BROKEN), then="hang"))
    await until(lambda: not cache.values())


async def test_a_heartbeat_is_not_a_change(server, cache, changes):
    def beating(version):
        ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": version}
        return node("a", version) | {"status": {"conditions": [ready]}}

    server.answer(page(beating("1")), stream(event("MODIFIED", beating("2"))))
    await server.request(2)
    assert changes == ["a"]
    assert cache.get("a").metadata.resource_version == "2"
