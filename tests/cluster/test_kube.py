"""The client and the informer against a real API server."""

from typing import Annotated, Any, Literal

import msgspec
import pytest

from gpuyard.api import crd, names
from gpuyard.api.meta import Model
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.events import Recorder
from gpuyard.kube.informer import Informer
from gpuyard.kube.objects import Meta
from tests.memory.contract import ClientContract
from tests.memory.tasks import running
from tests.unit.kube.scripted import until


@pytest.fixture(scope="module")
def gpu_node_crd(control_plane):
    (definition,) = (
        each for each in crd.definitions() if each["spec"]["names"]["kind"] == "GpuNode"
    )
    name = f"crd/{definition['metadata']['name']}"
    control_plane.kubectl(
        "apply", "--server-side", "-f-", stdin=msgspec.json.encode(definition).decode()
    )
    control_plane.kubectl("wait", "--for=condition=Established", name)
    yield
    control_plane.kubectl("delete", name)


class TestRealServer(ClientContract):
    @pytest.fixture
    def connect(self, control_plane, gpu_node_crd):
        return lambda manager: Client(control_plane.connection(), manager)

    async def test_an_event_shows_in_describe_node(self, client, control_plane, node):
        record = Recorder(client, "test").record
        await record(
            kinds.NODE, Meta(node.name, uid=node.uid), "First", "With a UID.", warning=True
        )
        await record(kinds.NODE, Meta(node.name), "Second", "é" * 5000)
        shown = control_plane.kubectl("describe", "node", node.name).stdout
        rows = {tuple(line.split()[:2]): line for line in shown.splitlines()}
        assert rows["Warning", "First"].endswith("With a UID.")
        assert rows["Normal", "Second"].endswith(f" {'é' * 512}")


class Feature(Model):
    """On whenever it is present, even if empty."""

    level: int = 0


class Spec(Model):
    """Uses all that the converter knows."""

    replicas: Annotated[int, msgspec.Meta(gt=0, le=64)] = 1
    share: Annotated[float, msgspec.Meta(lt=1)] | None = None
    mode: Literal["only"] = "only"
    width: Literal[1, 2] = 1
    gpus: Annotated[tuple[int | str, ...], msgspec.Meta(max_length=2)] = ()
    name: Annotated[str, msgspec.Meta(pattern="^[a-z]*$")] = ""
    layouts: dict[str, list[Any]] = msgspec.field(default_factory=dict)
    feature: Feature | None = None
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


async def test_an_informer_waits_for_its_crd_whose_schema_is_enforced(
    control_plane, widgets, caplog
):
    definition, create = widgets
    client = Client(control_plane.connection())
    cache = Informer(client, WIDGET, dict[str, Any])
    async with client, running(cache.run()):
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

        widget = {"apiVersion": WIDGET.api_version, "kind": "Widget", "metadata": {"name": "x"}}
        for spec in ({"feature": {"level": 1}}, {"feature": {}}, {}):
            text = msgspec.json.encode(widget | {"spec": spec}).decode()
            arguments = "apply", "--server-side", "-ojson", "-f-"
            stored = msgspec.json.decode(control_plane.kubectl(*arguments, stdin=text).stdout)
            assert stored["spec"] == spec | {"layouts": {}}
