"""Whatever one node reports, the other nodes are still planned for, explained and shown."""

import asyncio

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from gpuyard.api import names
from gpuyard.api.gpunode import GpuNodeStatus
from gpuyard.cli.commands import status
from gpuyard.controller.mig.ondemand import OnDemandMigController
from gpuyard.controller.state.informers import Informers
from gpuyard.diagnose.why import pending
from gpuyard.kube import kinds
from gpuyard.model.isolation import isolate
from gpuyard.model.report import gpu_status
from gpuyard.model.report_checks import INVALID_REPORT, vetted
from gpuyard.planner.mig import snapshot
from gpuyard.planner.scheduling import nodes as planned_nodes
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


class Api:
    """Records what the controller creates."""

    def __init__(self):
        self.created = []

    async def create(self, manifest):
        self.created.append(manifest)


def arrive(cache, **fields):
    cache._handle_event("MODIFIED", msgspec.Raw(msgspec.json.encode(fields)))


def cluster_of(**reports):
    cluster = Informers(Api(), "image")
    for name, reported in reports.items():
        metadata = {"name": name, "labels": {names.LAYOUT_LABEL: "on-demand"}}
        arrive(cluster.nodes, metadata=metadata, status={"allocatable": {"pods": "9"}})
        arrive(cluster.gpu_nodes, metadata={"name": name}, status=reported)
    return cluster


async def cut_nodes(cluster):
    """The nodes on which one pass cuts a GPU for a waiting pod."""
    slices = OnDemandMigController(cluster)
    arrive(cluster.pods, **msgspec.to_builtins(causes.pod(SLICE)))
    await slices._pass("")
    return set(slices._decided), slices


@pytest.fixture(params=["modelling", "planning"])
def bug(request, monkeypatch):
    """An exception that only the card GPU-bad brings out."""
    pieces, start = snapshot._pieces, planned_nodes.SimulatedNode.__init__

    def modelling(gpu, *rest):
        assert gpu.uuid != "GPU-bad"
        return pieces(gpu, *rest)

    def planning(self, host, now):
        assert all(board.uuid != "GPU-bad" for board in host.on_demand_gpus)
        start(self, host, now)

    if request.param == "modelling":
        monkeypatch.setattr(snapshot, "_pieces", modelling)
    else:
        monkeypatch.setattr(planned_nodes.SimulatedNode, "__init__", planning)


async def test_a_stored_report_with_a_negative_start_opens_and_stops_no_other_node():
    cluster = cluster_of(bad=report("GPU-bad", {"starts": (-1,)}), good=report())
    assert vetted(cluster.gpu_nodes.get("bad").status).gpus[0].reason == INVALID_REPORT
    assert (await cut_nodes(cluster))[0] == {"good"}


_NUMBERS = st.integers(-2, 9) | st.sampled_from([63, 64, 10**6, 2**62])
_NAMES = st.sampled_from(["", "x", "1g.10gb", "3g.40gb", "7g.80gb", "1c.7g.80gb"])
_PROFILE = dict.fromkeys(["compute_slices", "size", "max_count", "multiprocessors"], _NUMBERS)
_PROFILE |= {"name": _NAMES, "starts": st.lists(_NUMBERS, max_size=9).map(tuple)}


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.fixed_dictionaries({}, optional=_PROFILE),
    st.fixed_dictionaries({}, optional={"profile": _NAMES, "start": _NUMBERS, "size": _NUMBERS}),
)
def test_no_geometry_keeps_a_pod_from_a_cut_or_status_from_drawing(profile, instance):
    bad = report("GPU-bad", profile, instance)
    assert asyncio.run(cut_nodes(cluster_of(bad=bad, good=report())))[0]
    assert "GPUs: 1" in causes.drawn(replace(causes.node(), status=vetted(bad)))


@pytest.mark.usefixtures("bug")
async def test_an_exception_leaves_one_node_out_of_cuts_and_purchases_and_is_reported():
    cluster = cluster_of(bad=report("GPU-bad"), good=report())
    cut, slices = await cut_nodes(cluster)
    assert cut == {"good"}
    assert [host.name for host in await slices.hosts()] == ["good"]
    await slices._warn("bad")
    (event,) = cluster.client.created
    assert (event["reason"], event["involvedObject"].name) == ("NotPlanned", "bad")

    arrive(cluster.gpu_nodes, metadata={"name": "bad"}, status=report("GPU-mended"))
    assert [host.name for host in await slices.hosts()] == ["bad", "good"]


@pytest.mark.usefixtures("bug")
def test_why_answers_from_the_other_nodes_and_names_the_one_left_out():
    good = replace(causes.node(layout_label="on-demand"), status=report())
    renamed = replace(good.node, metadata=replace(good.node.metadata, name="broken"))
    bad = replace(good, node=renamed, status=report("GPU-bad"))
    answer = pending.explain(causes.pod(SLICE), replace(causes.scene(good), nodes=[bad, good]))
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


def test_a_subscriber_that_raises_stops_neither_the_watch_nor_other_subscribers():
    cluster, heard = cluster_of(), []
    for subscribe in (cluster.subscribe, lambda kind, call: cluster.subscribe_by_node(call, kind)):
        subscribe(kinds.GPU_NODE, int)
        subscribe(kinds.GPU_NODE, heard.append)
    arrive(cluster.gpu_nodes, metadata={"name": "bad"})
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
