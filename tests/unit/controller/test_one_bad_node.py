"""Whatever one node reports, the other nodes are still planned for, explained and shown."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from gpuyard.api import names
from gpuyard.api.gpunode import GpuNodeStatus
from gpuyard.cli.commands import status
from gpuyard.controller.state.informers import Informers
from gpuyard.diagnose import gpunodes
from gpuyard.diagnose.why import pending
from gpuyard.kube import kinds
from gpuyard.model.isolation import isolate
from gpuyard.model.report import gpu_status
from gpuyard.model.report_checks import INVALID_REPORT, sanitized_status
from gpuyard.planner.mig import snapshot
from gpuyard.planner.scheduling import plan
from gpuyard.planner.scheduling.nodes import SimulatedNode
from gpuyard.snapshot.pods import pod_info
from tests.memory import builders
from tests.memory.tasks import running, settle
from tests.unit.controller.mig.on_demand import on_demand_controller, requested_slices
from tests.unit.diagnose import test_causes as causes
from tests.unit.model.machines import machine

SLICE = "nvidia.com/mig-3g.40gb"
(CARD,) = machine(("h100-80gb", {"1g.10gb": 2})).cards


def report(uuid="GPU-good", profile=None, instance=None):
    """Of one card with two small slices. `profile` and `instance` change the first of each."""
    gpu, profiles = gpu_status(CARD, "Ready", "Sliced", ""), CARD.gpu.profiles
    instances = (replace(gpu.instances[0], **(instance or {})), *gpu.instances[1:])
    return GpuNodeStatus(
        gpus=(replace(gpu, uuid=uuid, instances=instances),),
        profiles={gpu.product: (replace(profiles[0], **(profile or {})), *profiles[1:])},
    )


def add_nodes(api_server, **reports):
    """Adds an on-demand node for each status, and a pending pod."""
    for name, reported in reports.items():
        gpu_node = {"apiVersion": names.API_VERSION, "kind": "GpuNode", "metadata": {"name": name}}
        node = builders.node(name, labels={names.LAYOUT_LABEL: "on-demand"})
        api_server.add(node, gpu_node | {"status": reported})
    api_server.add(builders.pod("p", {SLICE: 1}))


@pytest.fixture(params=["modelling", "planning"])
def bug(request, monkeypatch):
    """An exception that only the GPU with the UUID GPU-bad brings out."""
    build, start = snapshot.partitions_of_gpu, SimulatedNode.__init__

    def modelling(gpu, *rest):
        assert gpu.uuid != "GPU-bad"
        return build(gpu, *rest)

    def planning(self, node, *rest):
        assert all(gpu.uuid != "GPU-bad" for gpu in node.on_demand_gpus)
        start(self, node, *rest)

    if request.param == "modelling":
        monkeypatch.setattr(snapshot, "partitions_of_gpu", modelling)
    else:
        monkeypatch.setattr(SimulatedNode, "__init__", planning)


async def test_an_impossible_report_is_named_and_stops_no_other_node(api_server, virtual_clock):
    bad = report("GPU-bad", {"starts": (7, 7, 7), "size": 8})
    add_nodes(api_server, bad=bad, good=report())
    async with on_demand_controller(api_server, virtual_clock):
        assert requested_slices(api_server).keys() == {"good"}
        assert api_server.events(INVALID_REPORT, about="bad")
    (shown,) = await gpunodes.read(api_server.client(), ["bad"])
    assert shown.status.gpus[0].reason == INVALID_REPORT
    assert INVALID_REPORT in causes.drawn(shown)


_NUMBERS = st.integers(-2, 9) | st.sampled_from([63, 64, 10**6, 2**62])
_NAMES = st.sampled_from(["", "x", "1g.10gb", "3g.40gb", "7g.80gb", "1c.7g.80gb"])
_PROFILE = dict.fromkeys(["compute_slices", "size", "max_count", "multiprocessors"], _NUMBERS)
_PROFILE |= {"name": _NAMES, "starts": st.lists(_NUMBERS, max_size=9).map(tuple)}


@example({"starts": (-1,)}, {})
@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.fixed_dictionaries({}, optional=_PROFILE),
    st.fixed_dictionaries({}, optional={"profile": _NAMES, "start": _NUMBERS, "size": _NUMBERS}),
)
def test_no_geometry_keeps_a_pod_from_a_slice_or_status_from_drawing(profile, instance):
    """The reports are decoded without the API server's schema, as one stored earlier would be."""
    bad = report("GPU-bad", profile, instance)
    good = replace(causes.node(layout_label="on-demand"), status=report())
    view = causes.view_of(good)
    nodes = [view.snapshot_of(each).info for each in (replace(good, status=bad), good)]
    assert plan([pod_info(causes.pod(SLICE))], nodes, 0).expected
    assert "GPUs: 1" in causes.drawn(replace(causes.node(), status=sanitized_status(bad)))


@pytest.mark.usefixtures("bug")
async def test_an_exception_leaves_one_node_out_until_it_changes(api_server, virtual_clock):
    add_nodes(api_server, bad=report("GPU-bad"), good=report())
    async with on_demand_controller(api_server, virtual_clock) as state:
        assert requested_slices(api_server).keys() == {"good"}
        assert list((await state.snapshot()).nodes) == ["good"]
        assert len(api_server.events("NotPlanned", about="bad")) == 1

        api_server.patch(kinds.GPU_NODE, "bad", {"status": report("GPU-fixed")})
        await settle()
        assert list((await state.snapshot()).nodes) == ["bad", "good"]


@pytest.mark.usefixtures("bug")
def test_why_answers_from_the_other_nodes_and_names_the_one_left_out():
    good = replace(causes.node(layout_label="on-demand"), status=report())
    renamed = replace(good.node, metadata=replace(good.node.metadata, name="broken"))
    bad = replace(good, node=renamed, status=report("GPU-bad"))
    answer = pending.explain(causes.pod(SLICE), replace(causes.view_of(good), nodes=[bad, good]))
    assert answer.reason == "Slicing"
    assert "broken" in answer.cause


def test_status_goes_on_after_a_node_that_it_cannot_draw(monkeypatch):
    bar = status.bar

    def failing(gpu, *rest):
        assert gpu.uuid != "GPU-bad"
        return bar(gpu, *rest)

    monkeypatch.setattr(status, "bar", failing)
    reports = [replace(causes.node(), status=report(uuid)) for uuid in ("GPU-bad", "GPU-good")]
    drawn = [line.plain for line in status.draw(reports)]
    assert sum("cannot be shown" in line for line in drawn) == 1
    assert sum("|1g.10gb|" in line for line in drawn) == 1


async def test_a_subscriber_that_raises_stops_neither_the_watch_nor_other_subscribers(api_server):
    informers, heard = Informers(api_server.client(), builders.IMAGE), []
    for callback in (int, heard.append):
        informers.subscribe(kinds.GPU_NODE, callback)
        informers.subscribe_by_node(callback, kinds.GPU_NODE)
    async with running(informers.run()):
        await informers.synced()
        api_server.add(builders.gpu_node("bad"))
        await settle()
    assert heard == ["bad", "bad"]


@given(st.lists(st.integers(-2, 9), unique=True))
def test_isolation_finds_exactly_the_items_that_raise(shifts):
    result, failed = isolate(lambda some: [1 << each for each in some], shifts)
    assert result == [1 << each for each in shifts if each >= 0]
    assert [item for item, _ in failed] == [each for each in shifts if each < 0]


@pytest.mark.parametrize("failing_sizes", [{0, 1, 2}, {2}])
def test_isolation_raises_what_no_single_item_causes(failing_sizes):
    with pytest.raises(ZeroDivisionError):
        isolate(lambda some: 1 / (len(some) not in failing_sizes), ["a", "b"])
