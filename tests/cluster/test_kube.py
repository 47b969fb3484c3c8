"""The client and the cache against a real API server."""

import asyncio
import secrets
from contextlib import asynccontextmanager
from typing import Annotated, Any, Literal

import msgspec
import pytest

from gpuyard.api import crd, names
from gpuyard.api.meta import Model
from gpuyard.kube import client as client_module
from gpuyard.kube import errors, events, kinds
from gpuyard.kube.client import Client
from gpuyard.kube.informer import Informer
from gpuyard.kube.objects import MetadataOnly, Node, Pod, Reference
from tests.unit.kube.scripted import until


@pytest.fixture
async def client(control_plane):
    async with Client(control_plane.connection()) as client:
        yield client


@pytest.fixture
async def namespace(client, control_plane):
    name = f"kube-{secrets.token_hex(4)}"
    await client.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
    control_plane.kubectl("wait", "--for=create", "-n", name, "serviceaccount/default")
    yield name
    await client.delete(kinds.NAMESPACE, name)


@pytest.fixture
async def node(client):
    name = f"kube-{secrets.token_hex(4)}"
    made = await client.create({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}})
    yield Reference("v1", "Node", name, made["metadata"]["uid"])
    await client.delete(kinds.NODE, name)


def config_map(namespace, name, **metadata):
    metadata |= {"name": name, "namespace": namespace}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}


def pod(namespace, **spec):
    container = {"name": "c", "image": "none", "resources": {"limits": {"nvidia.com/gpu": 2}}}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "p", "namespace": namespace, "labels": {"app": "p"}},
        "spec": {"containers": [container], "terminationGracePeriodSeconds": 0, **spec},
    }


@asynccontextmanager
async def running(cache):
    async with asyncio.TaskGroup() as tasks:
        task = tasks.create_task(cache.run())
        yield cache
        task.cancel()


async def test_apply_takes_fields_over_and_drops_only_its_own(client, control_plane, namespace):
    async with Client(control_plane.connection(), "other") as other:
        await other.apply(config_map(namespace, "a", labels={"theirs": "1", "fought": "theirs"}))
    await client.apply(config_map(namespace, "a", labels={"old": "1", "fought": "ours"}))
    await client.apply(config_map(namespace, "a", labels={"fought": "ours"}))
    await client.apply(config_map(namespace, "a", labels={"rehearsed": "1"}), dry_run=True)
    found = await client.get(kinds.CONFIG_MAP, "a", MetadataOnly, namespace=namespace)
    assert found.metadata.labels == {"theirs": "1", "fought": "ours"}


async def test_a_merge_patch_of_status_adds_and_removes_keys(client, node):
    for status in (
        {"capacity": {"a.io/x": "1", "a.io/y": "2"}, "nodeInfo": {"bootID": "b", "osImage": "o"}},
        {"capacity": {"a.io/x": None}},
    ):
        await client.patch(kinds.NODE, node.name, {"status": status}, subresource="status")
    status = (await client.get(kinds.NODE, node.name, Node)).status
    assert status.capacity == {"a.io/y": "2"}
    assert (status.node_info.boot_id, status.node_info.os_image) == ("b", "o")


async def test_lists_across_pages_with_a_selector(client, namespace, monkeypatch):
    monkeypatch.setattr(client_module, "_PAGE_SIZE", 2)
    for number in range(7):
        await client.create(config_map(namespace, f"m{number}", labels={"odd": str(number % 2)}))
    found = await client.list(kinds.CONFIG_MAP, MetadataOnly, namespace=namespace, labels="odd=0")
    assert [each.metadata.name for each in found] == ["m0", "m2", "m4", "m6"]


async def test_finds_the_pods_of_a_node_with_their_limits(client, namespace, node):
    await client.create(pod(namespace, nodeName=node.name))
    (found,) = await client.list(kinds.POD, Pod, fields=f"spec.nodeName={node.name}")
    assert found.spec.containers[0].resources.limits == {"nvidia.com/gpu": "2"}
    assert (found.status.phase, found.metadata.deletion_timestamp) == ("Pending", None)


async def test_errors_carry_what_the_server_said(client, namespace):
    with pytest.raises(errors.NotFound, match='nodes "absent" not found') as caught:
        await client.get(kinds.NODE, "absent", Node)
    assert (caught.value.status, caught.value.reason) == (404, "NotFound")
    with pytest.raises(errors.Invalid, match=r"metadata\.labels"):
        await client.create(config_map(namespace, "a", labels={"a": "not a value"}))
    await client.create(config_map(namespace, "a"))
    with pytest.raises(errors.Conflict, match="already exists"):
        await client.create(config_map(namespace, "a"))


async def test_delete_spares_a_namesake_and_is_safe_to_repeat(client, node):
    with pytest.raises(errors.Conflict):
        await client.delete(kinds.NODE, node.name, uid="an-earlier-one")
    await client.delete(kinds.NODE, node.name, uid=node.uid)
    await client.delete(kinds.NODE, node.name, uid=node.uid)
    assert await client.list(kinds.NODE, Node, fields=f"metadata.name={node.name}") == []


async def test_eviction_obeys_a_disruption_budget(client, control_plane, namespace, node):
    await client.create(pod(namespace, nodeName=node.name))
    healthy = {"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}
    await client.patch(kinds.POD, "p", healthy, namespace=namespace, subresource="status")
    budget = "-n", namespace, "pdb", "keep"
    control_plane.kubectl("create", *budget, "--selector=app=p", "--min-available=1")
    with pytest.raises(errors.TooManyRequests, match="disruption budget"):
        await client.evict("p", namespace=namespace)

    control_plane.kubectl("delete", *budget)
    await client.evict("p", namespace=namespace)
    assert await client.list(kinds.POD, Pod, namespace=namespace) == []


async def test_an_event_shows_in_describe_node(client, control_plane, node):
    await events.record(client, node, "First", "With a UID.", warning=True, source="test")
    bare = Reference("v1", "Node", node.name)
    await events.record(client, bare, "Second", "é" * 5000, warning=False, source="test")
    shown = control_plane.kubectl("describe", "node", node.name).stdout
    rows = {tuple(line.split()[:2]): line for line in shown.splitlines()}
    assert rows["Warning", "First"].endswith("With a UID.")
    assert rows["Normal", "Second"].endswith(f" {'é' * 512}")


@pytest.mark.parametrize("into", [MetadataOnly, dict[str, Any]], ids=["metadata", "whole"])
async def test_a_cache_follows_objects_across_watches(client, namespace, monkeypatch, into):
    monkeypatch.setattr(client_module, "_WATCH_SECONDS", (1, 1))
    watch, ended, changes = client.watch, [], []

    async def counted(*args):
        ended.append(await watch(*args))

    monkeypatch.setattr(client, "watch", counted)
    where = {"namespace": namespace, "labels": "seen", "on_change": changes.append}
    await client.apply(config_map(namespace, "a", labels={"seen": ""}))
    async with running(Informer(client, kinds.CONFIG_MAP, into, **where)) as cache:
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


class Spec(Model):
    """Uses all that the converter knows."""

    replicas: Annotated[int, msgspec.Meta(gt=0, le=64)] = 1
    share: Annotated[float, msgspec.Meta(lt=1)] | None = None
    mode: Literal["only"] = "only"
    width: Literal[1, 2] = 1
    gpus: Annotated[tuple[int | str, ...], msgspec.Meta(max_length=2)] = ()
    name: Annotated[str, msgspec.Meta(pattern="^[a-z]*$")] = ""
    layouts: dict[str, list[Any]] = msgspec.field(default_factory=dict)
    on: bool | msgspec.UnsetType = msgspec.UNSET


WIDGET = kinds.Kind(names.API_VERSION, "Widget", "widgets", False)


@pytest.fixture
def widgets(control_plane):
    rule = {"rule": "!has(self.on) || self.on", "message": "must be on"}
    spec = Annotated[Spec, msgspec.Meta(extra_json_schema={"x-kubernetes-validations": [rule]})]
    definition = crd.definition("Widget", "widgets", "A test.", fields={"spec": spec}, columns={})

    def create(spec):
        widget = {"apiVersion": WIDGET.api_version, "kind": "Widget", "metadata": {"name": "w"}}
        text = msgspec.json.encode(widget | {"spec": spec}).decode()
        path = WIDGET.path()
        return control_plane.kubectl("create", "--raw", path, "-f-", stdin=text, check=False)

    yield definition, create
    control_plane.kubectl("delete", "crd", definition["metadata"]["name"])


async def test_a_cache_waits_for_its_crd_whose_schema_is_enforced(client, widgets, caplog):
    definition, create = widgets
    async with running(Informer(client, WIDGET, dict[str, Any])) as cache:
        await until(lambda: "HTTP 404" in caplog.text)
        assert not cache.synced.is_set()
        await client.apply(definition)
        await until(cache.synced.is_set)

        for field, bad in {
            "replicas": 0,
            "share": 1,
            "mode": "other",
            "width": 3,
            "gpus": [1, 2, 3],
            "name": "X",
        }.items():
            assert f"spec.{field}" in create({field: bad}).stderr
        assert "must be on" in create({"on": False}).stderr

        good = {"share": None, "gpus": [0, "GPU-1"], "layouts": {"a": [{"b": 1}]}, "on": True}
        assert create(good).stderr == ""
        await until(cache.values)
        assert cache.get("w")["spec"] == good
