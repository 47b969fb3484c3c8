"""The DRA backend in the real agent, with simulated GPUs and a stand-in for kubelet."""

import asyncio
import random
import socket
import subprocess
import sys

import pytest

from gpuyard.api import dra, names
from gpuyard.api.dra import DraFeatures
from gpuyard.host.node_paths import DRA_STATE
from gpuyard.host.root import Root
from gpuyard.kube import kinds
from gpuyard.model.fractions import MPS_SERVER_MIB
from gpuyard.sandbox.simulator.driver import Driver
from tests.unit.agent.claims import Claims, config, time_slicing

CORE = DraFeatures()
V136 = DraFeatures(counters="separate", shares="any", taints=True, extended_resources=True)
SMALL, LARGE, HALF = "gpu-0-mig-1g10gb-19-6", "gpu-0-mig-4g40gb-5-0", "gpu-0-mig-3g40gb-9-0"


@pytest.fixture
def serve(monkeypatch):
    """`serve(features)` says what the cluster has. The machine has no runtime to turn CDI on in."""
    monkeypatch.setattr("gpuyard.agent.plan.allocation._why_no_cdi", lambda *_: "")
    # As long as kubelet waits for NodePrepareResources.
    monkeypatch.setattr("gpuyard.kubelet.rpc._SECONDS", 45)

    def set_features(features):
        async def probe(*_):
            return features

        monkeypatch.setattr("gpuyard.kube.dra_features.probe", probe)

    return set_features


@pytest.fixture
def start_dra(make_node, serve):
    async def start(gpus="h100-80gb:1", features=V136, read_only=False, driver=None, **policy):
        serve(features)
        claims = Claims(node := make_node(gpus, driver=driver or Driver()))
        if read_only:
            (marker := Root(node.path) / names.READ_ONLY).parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
        node.set_policy(allocation="dra", **policy)
        await node.start()
        await until_offered(claims)
        return node, claims

    return start


async def until_offered(claims):
    await claims.register()
    await asyncio.sleep(5)
    await claims.node.until_reason("Ready", "Offered")


def share(gib, number):
    return {
        "shareID": f"share-{number}",
        "consumedCapacity": {"memory": f"{gib * 1024 + MPS_SERVER_MIB}Mi"},
    }


def test_an_agent_with_the_device_plugin_does_not_import_the_backend():
    script = "import sys, gpuyard.agent.manager; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "gpuyard.agent.backend_switch" in modules
    assert not [
        each for each in modules if each.startswith(("gpuyard.agent.dra", "gpuyard.kubelet.dra"))
    ]


async def test_with_the_core_alone_a_node_offers_whole_gpus_and_a_layouts_slices(start_dra):
    node, claims = await start_dra("h100-80gb:2", CORE)
    assert claims.offered().keys() == {"gpu-0", "gpu-1"}
    assert not node.kubelet.devices
    name = await claims.start("gpu-1")
    await node.set_layout("all-3g.40gb", "pending")
    await node.until(lambda: claims.offered().keys() == {HALF, "gpu-0-mig-3g40gb-9-4"})
    assert node.layout["blockedBy"] == [f"default/{name}"]
    await claims.end(name)
    await node.until(lambda: len(claims.offered()) == 4 and node.layout["state"] == "success")
    await node.set_layout("on-demand", "failed")
    assert "DRAPartitionableDevices" in node.layout["message"]


async def test_prepare_is_repeatable_across_a_restart_and_cuts_again_after_a_reboot(start_dra):
    node, claims = await start_dra()
    name = claims.allocate(SMALL, LARGE)
    first = await claims.prepare(name)
    assert [each.device_name for each in first.devices] == [SMALL, LARGE]
    await node.until(lambda: node.status.get("holders", {}).keys() == set(node.slices(0)) != set())
    slices = node.slices(0)
    assert await claims.prepare(name) == first
    await node.restart_agent()
    await until_offered(claims)
    assert (await claims.prepare(name), node.slices(0)) == (first, slices)

    await node.reboot()
    await until_offered(claims)
    assert claims.shapes() == []
    assert await claims.prepare(name) == first
    await node.until(lambda: claims.shapes() == ["1g.10gb", "4g.40gb"])
    assert len(claims.cdi_devices()) == 2

    await claims.end(name)
    assert not claims.cdi_devices()
    await node.until(lambda: node.status["gpus"][0]["mig"] == "off")


@pytest.mark.parametrize(
    ("held", "asked"), [(LARGE, HALF), (LARGE, LARGE), (SMALL, "gpu-0"), ("gpu-0", SMALL)]
)
async def test_an_overlap_is_refused_and_its_pod_is_retried_once_it_ends(start_dra, held, asked):
    node, claims = await start_dra()
    first, second = await claims.start(held), claims.allocate(asked)
    assert f"default/{first}" in (await claims.prepare(second)).error
    # The API server still has the first pod.
    await claims.unprepare(first)
    await node.until(lambda: node.api.get(kinds.POD, second)["metadata"].get("annotations"))
    assert not (await claims.prepare(second)).error


async def test_kubelet_is_never_given_a_name_that_it_has_and_all_its_names_stay(start_dra):
    node, claims = await start_dra("l4:1")
    name, kept = claims.allocate("gpu-0"), []
    for _ in range(3):
        kept += (await claims.prepare(name)).devices[0].cdi_device_ids
        claims.registry.with_name("dra_manager_state").write_text(str(kept))
        assert sorted(each.partition("=")[2] for each in kept) == sorted(claims.cdi_devices())
        Root(node.path).locate(DRA_STATE).write_bytes(b"")  # As a power cut may leave it.
        await node.reboot()
        await until_offered(claims)


async def test_kubelet_gets_all_of_a_pods_claims_or_none(start_dra):
    _, claims = await start_dra("l4:2")
    good, bad = claims.allocate("gpu-0"), claims.allocate("gpu-1", configs=[time_slicing("Huge")])
    for result in await claims.prepare_together(good, bad):
        assert "Huge" in result.error
        assert not result.devices


async def test_of_two_overlapping_claims_at_one_moment_only_one_is_prepared(start_dra):
    _, claims = await start_dra()
    both = claims.allocate(LARGE), claims.allocate(HALF)
    results = await asyncio.gather(*map(claims.prepare, both))
    assert sorted(bool(each.error) for each in results) == [False, True]


@pytest.mark.parametrize("content", [b"", b'{"claims": 3}'])
async def test_a_running_claim_is_safe_when_the_state_file_is_damaged(start_dra, content):
    node, claims = await start_dra()
    name = await claims.start(LARGE)
    slices, devices = await node.until(lambda: node.slices(0)), claims.cdi_devices()
    await node.kill_agent()
    Root(node.path).locate(DRA_STATE).write_bytes(content)
    await node.start()
    await until_offered(claims)
    assert f"default/{name}" in (await claims.prepare(claims.allocate(HALF))).error
    await asyncio.sleep(60)
    # Kubelet does not prepare again, and restarts the container by the CDI names that it has.
    assert (node.slices(0), claims.cdi_devices()) == (slices, devices)


async def test_a_claim_that_kubelet_never_unprepares_is_released_once_it_is_idle(start_dra):
    node, claims = await start_dra()
    node.api.delete(kinds.POD, await claims.start(LARGE), force=True)
    await asyncio.sleep(120)
    assert claims.shapes() == ["4g.40gb"]
    await node.until(lambda: not claims.shapes() and not node.status.get("holders"))


@pytest.mark.parametrize("features", [CORE, V136], ids=["no taints", "taints"])
async def test_a_faulty_gpu_is_kept_from_claims_until_it_is_released(start_dra, features):
    node, claims = await start_dra("l4:2", features)

    def usable():
        return [name for name, device in claims.offered().items() if not device.get("taints")]

    node.machine.fault(0, "xid", 119)
    await node.until(lambda: usable() == ["gpu-1"])
    assert ("gpu-0" in claims.offered()) == features.taints
    assert "119" in (await claims.prepare(name := claims.allocate("gpu-0"))).error
    node.release(0)
    await node.until(lambda: usable() == ["gpu-0", "gpu-1"])
    assert not (await claims.prepare(name)).error


async def test_a_time_slice_lasts_as_long_as_its_claim(start_dra):
    node, claims = await start_dra("l4:1")
    name = await claims.start("gpu-0", configs=[time_slicing("Long")])
    await node.restart_agent()
    await until_offered(claims)
    assert node.machine.time_slice(0) == 3
    await claims.end(name)
    assert node.machine.time_slice(0) == 0


async def test_a_read_only_node_changes_nothing_for_a_claim(start_dra):
    node, claims = await start_dra(read_only=True)
    assert claims.offered().keys() == {"gpu-0"}
    name = claims.allocate("gpu-0", configs=[time_slicing("Long")])
    assert "read-only" in (await claims.prepare(name)).error
    assert "does not offer" in (await claims.prepare(claims.allocate(SMALL))).error
    await claims.start("gpu-0", configs=[config(strategy="MPS")])
    assert (node.machine.time_slice(0), node.status["gpus"][0]["mig"]) == (0, "off")


async def test_shares_get_their_limits_and_no_more_than_the_gpu_has(start_dra):
    node, claims = await start_dra("l4:1", fractions={})
    assert claims.offered()["gpu-0"]["allowMultipleAllocations"]
    for number in range(2):
        reply = await claims.prepare(claims.allocate("gpu-0", **share(10, number)))
        assert reply.devices[0].cdi_device_ids[1].startswith("gpuyard.io/mps=")
    assert all("GPUYARD_GPU_MEMORY_MIB=10240" in e["env"] for e in claims.cdi_devices().values())
    assert "leave less" in (await claims.prepare(claims.allocate("gpu-0", **share(10, 2)))).error
    assert [each["gib"] for each in node.status["gpus"][0]["fractions"]] == [10, 10]


async def test_an_mps_claim_does_not_start_where_its_limit_would_not_hold(start_dra):
    node, claims = await start_dra("l4:1", driver=Driver("570.124.06"))
    name = claims.allocate("gpu-0", configs=[config(strategy="MPS")])
    assert "needs driver 580" in (await claims.prepare(name)).error
    assert not claims.cdi_devices()
    assert not node.status.get("holders")


async def test_the_agent_stands_back_while_nvidias_plugin_listens(start_dra):
    node, claims = await start_dra("l4:1")
    with socket.socket(socket.AF_UNIX) as theirs:
        theirs.bind(str(claims.registry / f"{dra.DRIVER}-reg.sock"))
        theirs.listen(1000)
        ready = await node.until_reason("Ready", "OtherPlugin")
        assert "NVIDIA's DRA plugin" in ready["message"]
        await node.until(lambda: not claims.offered() and len(list(claims.registry.iterdir())) == 1)
    await until_offered(claims)
    assert claims.offered().keys() == {"gpu-0"}


async def test_a_node_changes_backend_only_when_no_pod_holds_a_gpu(make_node, serve):
    serve(V136)
    claims = Claims(node := make_node("l4:2"))
    await node.start()
    await node.until_allocatable(2)
    by_plugin, _ = await node.start_pod()
    node.set_policy(allocation="dra")
    await asyncio.sleep(60)
    assert by_plugin in node.condition("Ready")["message"]
    assert (node.allocatable(), claims.offered()) == (2, {})
    node.end_pod(by_plugin)
    await until_offered(claims)
    assert (node.allocatable(), len(claims.offered())) == (0, 2)

    by_claim = await claims.start("gpu-0")
    node.set_policy(allocation="device-plugin")
    await asyncio.sleep(60)
    assert by_claim in node.condition("Ready")["message"]
    assert (node.allocatable(), len(claims.offered())) == (0, 2)
    await claims.end(by_claim)
    await node.until_allocatable(2)
    assert not claims.offered()


@pytest.mark.parametrize("lacks", ["1.34", "CDI"])
async def test_a_node_that_cannot_serve_claims_says_why_and_keeps_the_plugin(
    make_node, request, lacks
):
    if lacks == "1.34":
        request.getfixturevalue("serve")(None)
    node = make_node("l4:1")
    node.set_policy(allocation="dra")
    await node.start()
    assert lacks in (await node.until_reason("PolicyApplied", "Refused"))["message"]
    await node.until_allocatable(1)
    await node.until_reason("Ready", "Offered")


async def test_a_fixed_layout_takes_over_from_claims_without_harming_one(start_dra):
    node, claims = await start_dra()
    name = await claims.start(LARGE)
    held = await node.until(lambda: node.slices(0))
    await node.set_layout("all-1g.10gb", "pending")
    await asyncio.sleep(90)
    assert held[0] in node.slices(0)
    assert not [each for each in claims.offered() if int(each.rpartition("-")[2]) < 4]
    await claims.end(name)
    await node.until(lambda: node.layout["state"] == "success" and len(claims.offered()) == 7)
    await asyncio.sleep(90)
    assert claims.shapes() == ["1g.10gb"] * 7


async def test_nothing_is_offered_while_the_driver_is_released(start_dra):
    node, claims = await start_dra()
    node.set_spec(releaseDriver=True)
    await node.until_reason("DriverReady", "DriverReleased")
    await node.until(lambda: all(each.get("taints") for each in claims.offered().values()))
    assert (await claims.prepare(name := claims.allocate(SMALL))).error
    node.set_spec(releaseDriver=False)
    await node.until_reason("Ready", "Offered")
    assert not (await claims.prepare(name)).error


async def test_a_slice_that_fails_the_cuda_check_is_given_to_no_pod(start_dra):
    node, claims = await start_dra()
    node.machine.miscompute(0)
    name = claims.allocate(SMALL)
    assert "cannot be used" in (await claims.prepare(name)).error
    assert not claims.cdi_devices()
    await claims.end(name)
    await asyncio.sleep(90)
    assert all(each.get("taints") for each in claims.offered().values())
    node.machine.miscompute(0, on=False)
    await node.until(lambda: not any(e.get("taints") for e in claims.offered().values()), 600)


async def test_a_scheduler_that_allocates_at_random_gets_no_hardware_twice(start_dra):
    node, claims = await start_dra()
    chance, offered, running = random.Random(0), claims.offered(), {}

    def counters(device):
        """Each counter of an H100 has the value 1."""
        return offered[device]["consumesCounters"][0]["counters"].keys()

    for step in range(40):
        if running and chance.random() < 0.4:
            await claims.end(name := chance.choice(sorted(running)))
            del running[name]
        if step % 10 == 9:
            await chance.choice((node.restart_agent, node.reboot))()
            await claims.register()
            results = await asyncio.gather(*map(claims.prepare, running))
            assert not any(each.error for each in results)
        device = chance.choice(sorted(offered))
        free = all(counters(device).isdisjoint(counters(other)) for other in running.values())
        error = (await claims.prepare(name := claims.allocate(device))).error
        assert (not error) == free, (device, running, error)
        if free:
            running[name] = device
        else:
            await claims.end(name)
        await asyncio.sleep(3)
        wanted = (offered[each]["attributes"].get("profile") for each in running.values())
        assert claims.shapes() == sorted(each["string"] for each in wanted if each)


async def test_a_claim_is_prepared_although_its_gpu_is_slow_to_change(start_dra):
    node, claims = await start_dra()
    node.nvml.delays["mig.set_mode"] = 17
    starting = asyncio.create_task(claims.start(SMALL))
    await node.until(lambda: node.out_of_service() == {0: "SlowMigChange"})
    await starting
    await node.until(lambda: claims.shapes() == ["1g.10gb"] and not node.out_of_service())


async def test_a_claim_for_a_new_slice_waits_for_the_reset_of_another_gpu(start_dra):
    node, claims = await start_dra("h100-80gb:2")
    node.machine.set_reset(1, seconds=10)
    node.set_spec(approvedResets={node.machine.uuids[1]: {"id": "first"}})
    await node.until(lambda: node.nvml.detached)
    await claims.start(SMALL)
    assert node.machine.resets(1) == 1


@pytest.mark.parametrize("kubelet_has_it", [False, True])
async def test_a_claim_that_stayed_on_record_is_released_when_kubelet_has_dropped_it(
    start_dra, kubelet_has_it
):
    node, claims = await start_dra()
    name = await claims.start("gpu-0")
    path = Root(node.path).locate(DRA_STATE)
    recorded = path.read_bytes()
    await claims.end(name)
    await node.kill_agent()
    path.write_bytes(recorded)  # The disk was full.
    saved = f'{{"ClaimUID":"uid-{name}"}}' if kubelet_has_it else "{}"
    claims.registry.with_name("dra_manager_state").write_text(saved)
    await node.start()
    await until_offered(claims)

    following = claims.allocate("gpu-0")
    assert ("overlaps" in (await claims.prepare(following)).error) == kubelet_has_it
    await asyncio.sleep(180)
    assert (await claims.prepare(following)).error == ""
