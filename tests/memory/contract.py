"""The behaviour that the in-memory API server shares with a real one, seen through the client."""

import asyncio
import secrets
from contextlib import suppress
from typing import Any

import msgspec
import pytest

from gpuyard.api import names
from gpuyard.kube import client as client_module
from gpuyard.kube import errors, kinds
from gpuyard.kube.client import Selection
from gpuyard.kube.events import Recorder
from gpuyard.kube.informer import Informer
from gpuyard.kube.objects import Meta, MetadataOnly, Node, Pod, Reference
from gpuyard.runtime.polling import poll_until
from tests.memory.builders import disruption_budget
from tests.memory.tasks import running, until


def config_map(namespace, name, **metadata):
    metadata |= {"name": name, "namespace": namespace}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}


def pod(namespace, name="p", **spec):
    container = {"name": "c", "image": "none", "resources": {"limits": {"nvidia.com/gpu": 2}}}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": namespace, "labels": {"app": "p"}},
        "spec": {"containers": [container], "terminationGracePeriodSeconds": 0, **spec},
    }


class ClientContract:
    """Subclasses give the fixture `connect`, a function from a field manager's name to a Client."""

    @pytest.fixture
    async def client(self, connect):
        async with connect("gpuyard") as client:
            yield client

    @pytest.fixture
    async def namespace(self, client):
        name = f"kube-{secrets.token_hex(4)}"
        await client.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
        account = {"name": "default", "namespace": name}
        await client.apply({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": account})
        yield name
        await client.delete(kinds.NAMESPACE, name)

    @pytest.fixture
    async def node(self, client):
        name = f"kube-{secrets.token_hex(4)}"
        made = await client.create({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}})
        yield Reference("v1", "Node", name, made["metadata"]["uid"])
        await client.delete(kinds.NODE, name)

    @pytest.fixture
    async def gpu_node(self, client):
        """The head of a manifest, for a GpuNode that exists with neither spec nor status."""
        name = f"kube-{secrets.token_hex(4)}"
        head = {"apiVersion": names.API_VERSION, "kind": "GpuNode", "metadata": {"name": name}}
        await client.apply(head)
        yield head
        await client.delete(kinds.GPU_NODE, name)

    async def test_apply_takes_fields_over_and_drops_only_its_own(self, client, connect, namespace):
        async with connect("other") as other:
            await other.apply(
                config_map(namespace, "a", labels={"theirs": "1", "fought": "theirs"})
            )
        await client.apply(config_map(namespace, "a", labels={"old": "1", "fought": "ours"}))
        await client.apply(config_map(namespace, "a", labels={"fought": "ours"}))
        await client.apply(config_map(namespace, "a", labels={"rehearsed": "1"}), dry_run=True)
        found = await client.get(kinds.CONFIG_MAP, "a", MetadataOnly, namespace=namespace)
        assert found.metadata.labels == {"theirs": "1", "fought": "ours"}

    async def test_a_merge_patch_of_status_adds_and_removes_keys(self, client, node):
        for status in (
            {
                "capacity": {"a.io/x": "1", "a.io/y": "2"},
                "nodeInfo": {"bootID": "b", "osImage": "o"},
            },
            {"capacity": {"a.io/x": None}},
        ):
            await client.patch(kinds.NODE, node.name, {"status": status}, subresource="status")
        status = (await client.get(kinds.NODE, node.name, Node)).status
        assert status.capacity == {"a.io/y": "2"}
        assert (status.node_info.boot_id, status.node_info.os_image) == ("b", "o")

    async def test_lists_across_pages_with_a_selector(self, client, namespace, monkeypatch):
        monkeypatch.setattr(client_module, "_PAGE_SIZE", 2)
        for number in range(7):
            await client.create(
                config_map(namespace, f"m{number}", labels={"odd": str(number % 2)})
            )
        found = await client.list(
            kinds.CONFIG_MAP, MetadataOnly, namespace=namespace, labels="odd=0"
        )
        assert [each.metadata.name for each in found] == ["m0", "m2", "m4", "m6"]

    async def test_finds_the_pods_of_a_node_with_their_limits(self, client, namespace, node):
        await client.create(pod(namespace, nodeName=node.name))
        (found,) = await client.list(kinds.POD, Pod, fields=f"spec.nodeName={node.name}")
        assert found.spec.containers[0].resources.limits == {"nvidia.com/gpu": "2"}
        assert (found.status.phase, found.metadata.deletion_timestamp) == ("Pending", None)

    async def test_errors_carry_what_the_server_said(self, client, namespace):
        with pytest.raises(errors.NotFound, match='nodes "absent" not found') as caught:
            await client.get(kinds.NODE, "absent", Node)
        assert (caught.value.status, caught.value.reason) == (404, "NotFound")
        with pytest.raises(errors.Invalid, match=r"metadata\.labels"):
            await client.create(config_map(namespace, "a", labels={"a": "not a value"}))
        await client.create(config_map(namespace, "a"))
        with pytest.raises(errors.Conflict, match="already exists"):
            await client.create(config_map(namespace, "a"))

    async def test_delete_spares_a_namesake_and_is_safe_to_repeat(self, client, node):
        with pytest.raises(errors.Conflict):
            await client.delete(kinds.NODE, node.name, uid="an-earlier-one")
        await client.delete(kinds.NODE, node.name, uid=node.uid)
        await client.delete(kinds.NODE, node.name, uid=node.uid)
        assert await client.list(kinds.NODE, Node, fields=f"metadata.name={node.name}") == []

    @pytest.mark.parametrize("into", [MetadataOnly, dict[str, Any]], ids=["metadata", "whole"])
    async def test_a_cache_follows_objects_across_watches(
        self, client, namespace, monkeypatch, into
    ):
        monkeypatch.setattr(client_module, "_WATCH_SECONDS", (1, 1))
        watch, ended, changes = client.watch, [], []

        async def counted(*args):
            ended.append(await watch(*args))

        monkeypatch.setattr(client, "watch", counted)
        where = {"namespace": namespace, "labels": "seen", "on_change": changes.append}
        await client.apply(config_map(namespace, "a", labels={"seen": ""}))
        cache = Informer(client, kinds.CONFIG_MAP, into, **where)
        async with running(cache.run()):
            await until(lambda: ended)
            text = "a\u0085b" * 50_000
            long = {"metadata": {"annotations": {"text": text}}}
            await client.patch(kinds.CONFIG_MAP, "a", long, namespace=namespace)
            await until(lambda: len(changes) == 2)
            held = msgspec.to_builtins(cache.get(f"{namespace}/a"))
            assert held["metadata"]["annotations"] == {"text": text}

            await client.apply(config_map(namespace, "a"))
            await until(lambda: not cache.values())
        assert changes == [f"{namespace}/a"] * 3

    @pytest.mark.parametrize(
        ("labels", "expected"),
        [("k", "ab"), ("!k", "c"), ("k!=a", "bc"), ("k in (a, x),k", "a"), ("k notin (a,b)", "c")],
    )
    async def test_label_selectors(self, client, namespace, labels, expected):
        for name, own in {"a": {"k": "a"}, "b": {"k": "b"}, "c": {}}.items():
            await client.create(config_map(namespace, name, labels=own | {"ours": ""}))
        where = {"namespace": namespace, "labels": f"ours,{labels}"}
        found = await client.list(kinds.CONFIG_MAP, MetadataOnly, **where)
        assert "".join(each.metadata.name for each in found) == expected

    async def test_field_selectors_work_only_on_indexed_fields(self, client, namespace, node):
        await client.create(pod(namespace, "bound", nodeName=node.name))
        await client.create(pod(namespace, "free"))
        fields = "spec.nodeName!=,status.phase=Pending"
        (found,) = await client.list(kinds.POD, Pod, namespace=namespace, fields=fields)
        assert found.metadata.name == "bound"
        assert found.spec.containers[0].resources.requests == {"nvidia.com/gpu": "2"}
        with pytest.raises(errors.Invalid):
            await client.list(kinds.POD, Pod, fields="spec.priority=1")

    async def test_events_get_generated_names_and_are_found_by_source(self, client, namespace):
        about = Meta("p", namespace, "uid")
        for source in ("one", "one", "other"):
            await Recorder(client, source).record(kinds.POD, about, "Reason", "Text.")
        where = {"namespace": namespace, "fields": "source=one,involvedObject.uid=uid"}
        assert len(await client.list(kinds.EVENT, MetadataOnly, **where)) == 2

    async def test_a_write_pinned_to_an_old_version_conflicts(self, client, namespace):
        first = (await client.create(config_map(namespace, "a")))["metadata"]["resourceVersion"]

        async def label(value, version):
            patch = {"metadata": {"resourceVersion": version, "labels": {"k": value}}}
            written = await client.patch(kinds.CONFIG_MAP, "a", patch, namespace=namespace)
            return written["metadata"]["resourceVersion"]

        second = await label("1", first)
        assert await label("1", second) == second != first
        with pytest.raises(errors.Conflict):
            await label("2", first)

    async def test_a_write_pinned_to_a_uid_neither_changes_a_namesake_nor_creates(
        self, client, gpu_node
    ):
        name = gpu_node["metadata"]["name"]
        pinned = gpu_node | {
            "metadata": {"name": name, "uid": "earlier"},
            "spec": {"maintenance": True},
        }
        with pytest.raises(errors.Invalid):
            await client.apply(pinned)
        with pytest.raises(errors.Invalid):
            await client.patch(kinds.GPU_NODE, name, pinned)
        await client.delete(kinds.GPU_NODE, name)
        with pytest.raises(errors.Conflict):
            await client.apply(pinned)
        with pytest.raises(errors.NotFound):
            await client.apply(gpu_node | {"status": {"summary": "s"}}, subresource="status")

    async def test_spec_and_status_are_written_apart_and_only_spec_counts_as_a_generation(
        self, client, gpu_node
    ):
        name = gpu_node["metadata"]["name"]
        both = {"spec": {"maintenance": True}, "status": {"summary": "first"}}
        written = await client.patch(kinds.GPU_NODE, name, both)
        assert (written["metadata"]["generation"], written.get("status")) == (2, None)
        both = {"spec": {"maintenance": False}, "status": {"summary": "second"}}
        await client.apply(gpu_node | both, subresource="status")
        written = await client.patch(kinds.GPU_NODE, name, {"metadata": {"labels": {"a": "b"}}})
        assert written["metadata"]["generation"] == 2
        assert (written["spec"], written["status"]) == (
            {"maintenance": True},
            {"summary": "second"},
        )

    async def test_managers_apply_their_own_conditions(self, client, connect, gpu_node):
        async def report(client, *types, **rest):
            conditions = [{"type": each, "status": "True", "reason": "Fine"} for each in types]
            status = {"conditions": conditions, **rest}
            written = await client.apply(gpu_node | {"status": status}, subresource="status")
            return {each["type"] for each in written["status"].pop("conditions")}, written["status"]

        await report(client, "Ours", "Dropped", "Shared", summary="s", resources={"a": 1, "b": 2})
        async with connect("other") as other:
            await report(other, "Theirs", "Shared")
        left = await report(client, "Ours", resources={"a": 1})
        assert left == ({"Ours", "Theirs", "Shared"}, {"resources": {"a": 1}})

    async def test_a_patch_takes_a_field_from_the_manager_that_applied_it(self, client, namespace):
        await client.apply(config_map(namespace, "a", labels={"edited": "1", "same": "1"}))
        patch = {"metadata": {"labels": {"edited": "2", "same": "1"}}}
        await client.patch(kinds.CONFIG_MAP, "a", patch, namespace=namespace)
        written = await client.apply(config_map(namespace, "a"))
        assert written["metadata"]["labels"] == {"edited": "2"}
        assert await client.apply(config_map(namespace, "a")) == written

    async def test_applying_an_empty_map_over_its_last_entry_is_refused(self, client, gpu_node):
        await client.apply(gpu_node | {"spec": {"onDemand": {"GPU-1": {"mig": True}}}})
        with pytest.raises(errors.Invalid):
            await client.apply(gpu_node | {"spec": {"onDemand": {}}})

    async def test_the_schema_refuses_wrong_values_and_drops_unknown_fields(self, client, gpu_node):
        name = gpu_node["metadata"]["name"]
        for status in (
            {"summary": 1},
            {"conditions": [{"type": "Ready"}]},
            {"resources": {"a": -1}},
        ):
            with pytest.raises(errors.Invalid):
                await client.patch(kinds.GPU_NODE, name, {"status": status}, subresource="status")
        written = await client.patch(kinds.GPU_NODE, name, {"spec": {"maintenance": True, "x": 1}})
        assert written["spec"] == {"maintenance": True}
        with pytest.raises(errors.ApiError, match="not declared in schema"):
            await client.apply(gpu_node | {"spec": {"x": 1}})

    async def test_a_finalizer_holds_a_deleted_object(self, client, namespace):
        await client.create(config_map(namespace, "a", finalizers=["example.com/hold"]))
        await client.delete(kinds.CONFIG_MAP, "a", namespace=namespace)
        held = await client.get(kinds.CONFIG_MAP, "a", MetadataOnly, namespace=namespace)
        assert held.metadata.deletion_timestamp
        await client.patch(
            kinds.CONFIG_MAP, "a", {"metadata": {"finalizers": None}}, namespace=namespace
        )
        with pytest.raises(errors.NotFound):
            await client.get(kinds.CONFIG_MAP, "a", MetadataOnly, namespace=namespace)

    async def test_only_a_bound_and_unfinished_pod_gets_its_grace_period(
        self, client, namespace, node
    ):
        for name, where in {"bound": node.name, "done": node.name, "free": None}.items():
            await client.create(
                pod(namespace, name, nodeName=where, terminationGracePeriodSeconds=30)
            )
            if name == "done":
                done = {"status": {"phase": "Succeeded"}}
                await client.patch(kinds.POD, name, done, namespace=namespace, subresource="status")
            await client.delete(kinds.POD, name, namespace=namespace)
        (left,) = await client.list(kinds.POD, Pod, namespace=namespace)
        assert left.metadata.name == "bound"
        assert left.metadata.deletion_timestamp > left.metadata.creation_timestamp

    async def test_dependents_go_with_their_owner(self, client, namespace, node):
        await client.create(config_map(namespace, "a", ownerReferences=[node]))
        await client.delete(kinds.NODE, node.name)

        async def gone():
            where = {"namespace": namespace, "fields": "metadata.name=a"}
            return not await client.list(kinds.CONFIG_MAP, MetadataOnly, **where)

        assert await poll_until(gone, timeout=60)

    async def test_eviction_obeys_disruption_budgets(self, client, namespace, node):
        async def evicted(name):
            with suppress(errors.TooManyRequests):
                await client.evict(name, namespace=namespace)
                return True

        healthy = {
            "status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        }
        for name in ("first", "second", "pending"):
            await client.create(pod(namespace, name, nodeName=node.name))
        for name in ("first", "second"):
            await client.patch(kinds.POD, name, healthy, namespace=namespace, subresource="status")
        await client.create(disruption_budget("keep", {"app": "p"}, namespace=namespace))
        assert await evicted("pending")
        # A real budget refuses everything until its controller has counted the pods.
        assert await poll_until(lambda: evicted("first"), timeout=60)
        with pytest.raises(errors.TooManyRequests, match="disruption budget"):
            await client.evict("second", namespace=namespace)

        await client.create(disruption_budget("again", {"app": "p"}, namespace=namespace))
        with pytest.raises(errors.ApiError) as caught:
            await client.evict("second", namespace=namespace)
        assert caught.value.status == 500

        for name in ("keep", "again"):
            await client.delete(kinds.DISRUPTION_BUDGET, name, namespace=namespace)
        with pytest.raises(errors.Conflict):
            await client.evict("second", namespace=namespace, uid="an-earlier-one")
        await client.evict("second", namespace=namespace)
        assert await client.list(kinds.POD, Pod, namespace=namespace) == []

    async def test_a_watch_replays_changes_as_its_selector_sees_them(
        self, client, namespace, monkeypatch
    ):
        monkeypatch.setattr(client_module, "_WATCH_SECONDS", (5, 5))
        since = (await client.create(config_map(namespace, "a")))["metadata"]["resourceVersion"]
        for labels in ({"seen": "1"}, {"seen": "2"}, {}):
            await client.apply(config_map(namespace, "a", labels=labels))
        selection, seen = Selection(kinds.CONFIG_MAP, MetadataOnly, namespace, "seen"), []
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(client.watch(selection, since, lambda event, raw: seen.append(event)))
            await until(lambda: "DELETED" in seen, timeout=60)
            # A bookmark comes only if the version has moved since the watch began.
            await client.create(config_map(namespace, "unseen"))
        assert list(dict.fromkeys(seen)) == ["ADDED", "MODIFIED", "DELETED", "BOOKMARK"]

    async def test_a_watch_from_before_the_servers_history_has_expired(self, client, gpu_node):
        with pytest.raises(errors.Gone):
            await client.watch(Selection(kinds.GPU_NODE, MetadataOnly), "1", lambda *event: None)
