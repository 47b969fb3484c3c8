"""The repair controller, against a stand-in for the agents."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from prometheus_client import REGISTRY

from gpuyard.api import names
from gpuyard.api.disruption import DO_NOT_DISRUPT, REPAIR_TAINT, Reason
from gpuyard.controller.health.fault_alarm import FaultAlarmController
from gpuyard.controller.health.repair import RepairController
from gpuyard.controller.mig.reboot import MigRebootController
from gpuyard.kube import kinds
from gpuyard.kube.objects import GpuNode
from gpuyard.planner.repair import DAY, MAX_RESETS_PER_DAY, REBOOT_SECONDS, RESET_SECONDS
from tests.memory import builders
from tests.memory.scheduler import refuse_probes
from tests.memory.tasks import running, until
from tests.unit.controller.disruption.rig import evictions, holds, leader, taints
from tests.unit.controller.health.agents import GPU, Agents


class Repair:
    def __init__(self, cluster, disruptions):
        self._alarm = FaultAlarmController(cluster)
        self._repair = RepairController(cluster, disruptions, self._alarm)

    async def run(self):
        await asyncio.gather(self._alarm.run(), self._repair.run())


@pytest.fixture
def api(api_server, caplog):
    api_server.pod_shutdown_seconds = 5
    api_server.add(*builders.gpu_machine("a", "l4", "l4"), *builders.gpu_machine("b", "l4", "l4"))
    yield api_server
    assert not [each for each in caplog.get_records("call") if each.exc_info]


@pytest.fixture
def agents(api, virtual_clock):
    agents = Agents(api, virtual_clock)
    yield agents
    assert not agents.harmed


@pytest.fixture
def term(api, agents, virtual_clock):
    """One term of the controller, with the agents and the scheduler."""

    @asynccontextmanager
    async def start():
        async with (
            leader(api, virtual_clock, Repair, MigRebootController),
            running(agents.run(), refuse_probes(api)),
        ):
            yield

    return start


def allow(api, up_to, **spec):
    api.add(builders.gpu_policy("all", repair={"upTo": up_to}, **spec))


def spec_of(api, node="a"):
    return api.get(kinds.GPU_NODE, node, GpuNode).spec


async def reaches(agents, step, node="a", index=0):
    await until(lambda: agents.step(node, index) == step)


async def test_only_the_faulty_gpus_pod_is_evicted_and_the_gpu_is_reset(api, agents, term):
    agents.start_pod("victim", "a", 0)
    agents.start_pod("neighbour", "a", 1)
    # Another node has used up the budget.
    api.patch(kinds.NODE, "b", {"spec": {"taints": [{"key": "x", "effect": "NoSchedule"}]}})
    held = {"gpuyard.io/disruption": '{"MigLayout": {"budgeted": true}}'}
    api.patch(kinds.NODE, "b", {"metadata": {"annotations": held}})
    async with term():
        agents.fault("a")
        await reaches(agents, "Recovered")
    assert (evictions(api), agents.resets) == ({"victim"}, {"a": 1})
    assert not (taints(api, "a"))
    assert not (spec_of(api).approved_resets)
    reasons = [each["reason"] for each in api.events(about="a")]
    assert reasons == ["ResetApproved", "GpuRepaired"]


async def test_a_pod_that_started_after_the_fault_is_waited_for(api, agents, term):
    agents.fault("a")
    agents.start_pod("late", "a", age=-1)
    async with term():
        await asyncio.sleep(120)
        assert (agents.step("a"), evictions(api), agents.resets) == ("WaitingForPods", set(), {})
        api.delete(kinds.POD, "late")
        await reaches(agents, "Recovered")


async def test_a_warning_evicts_nobody_and_resets_nothing(api, agents, term):
    agents.start_pod("job", "a")
    async with term():
        for index in (0, 1):
            agents.fault("a", index, "ThermalSlowdown", "retest", ended=False)
        await asyncio.sleep(700)
    assert not (evictions(api))
    assert not (api.calls("patch", kinds.GPU_NODE))


async def test_a_fault_that_ends_no_work_waits_for_the_pod(api, agents, term):
    agents.start_pod("job", "a")
    async with term():
        agents.fault("a", 0, "PcieLinkNarrowed", ended=False)
        await asyncio.sleep(120)
        assert not (evictions(api))
        assert not (agents.resets)
        api.patch(kinds.POD, "job", {"status": {"phase": "Succeeded"}})
        api.delete(kinds.POD, "job", force=True)
        await reaches(agents, "Recovered")


@pytest.mark.parametrize(
    "pod",
    [
        {"owner": None},
        {"owner": "Node"},
        {"annotations": {DO_NOT_DISRUPT: "true"}},
        {"annotations": {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}},
    ],
    ids=["bare", "static", "do-not-disrupt", "safe-to-evict"],
)
async def test_a_protected_pod_gets_an_event_and_is_waited_for(api, agents, term, pod):
    allow(api, "reboot")
    agents.start_pod("precious", "a", **pod)
    async with term():
        agents.fault("a")
        await asyncio.sleep(RESET_SECONDS + 100)
        assert api.events("RepairWaiting", about="precious")
        assert (agents.step("a"), evictions(api), agents.resets) == ("WaitingForPods", set(), {})
        api.delete(kinds.POD, "precious")
        await reaches(agents, "Recovered")


async def test_a_disruption_budget_blocks_the_eviction_until_it_has_room(api, agents, term):
    agents.start_pod("victim", "a", labels={"app": "x"})
    api.add(builders.disruption_budget("one", {"app": "x"}))
    async with term():
        agents.fault("a")
        await asyncio.sleep(RESET_SECONDS + 100)
        assert api.events("EvictionRefused", about="victim")
        assert (agents.step("a"), agents.resets) == ("Evicting", {})
        agents.start_pod("replica", "b", labels={"app": "x"})
        await reaches(agents, "Recovered")


@pytest.mark.parametrize("needs", ["reset", "reboot"])
async def test_a_slices_fault_never_harms_the_other_slices(api, agents, term, needs):
    allow(api, "reboot")
    api.add(*builders.gpu_machine("m", ("a30", {"2g.12gb": 2})))
    faulty, other = agents.slices("m")
    agents.start_pod("victim", "m", faulty)
    agents.start_pod("neighbour", "m", other)
    async with term():
        agents.fault("m", 0, "Xid95", needs, mig_device=faulty)
        await asyncio.sleep(RESET_SECONDS + 100)
        assert (evictions(api), agents.resets, holds(api)) == ({"victim"}, {}, {})
        api.delete(kinds.POD, "neighbour")
        await reaches(agents, "Recovered", "m")


async def test_a_reset_is_withdrawn_when_a_pod_takes_another_slice_first(api, agents, term):
    api.add(*builders.gpu_machine("m", ("a30", {"2g.12gb": 2})))
    faulty, other = agents.slices("m")
    agents.reset = "ignored"
    async with term():
        agents.fault("m", 0, "Xid95", mig_device=faulty)
        for _ in range(MAX_RESETS_PER_DAY + 1):
            await until(lambda: spec_of(api, "m").approved_resets)
            agents.start_pod("quick", "m", other, age=0)
            await until(lambda: not spec_of(api, "m").approved_resets)
            api.delete(kinds.POD, "quick", force=True)
        agents.reset = "helps"
        await reaches(agents, "Recovered", "m")


@pytest.mark.parametrize(
    ("outcome", "resets"), [("Refused", 1), ("useless", 1), ("Failed", 2), ("ignored", 0)]
)
async def test_by_default_a_failed_reset_leaves_the_gpu_out(api, agents, term, outcome, resets):
    agents.reset = outcome
    agents.start_pod("neighbour", "a", 1)
    async with term():
        agents.fault("a")
        await reaches(agents, "Failed")
        await asyncio.sleep(300)
    assert (agents.resets["a"], agents.reboots, evictions(api)) == (resets, {}, set())
    assert not (spec_of(api).approved_resets)
    assert not (holds(api))
    gpu, message = agents.status("a").gpus[0], api.events("RepairFailed", about="a")[0]["message"]
    assert all(fact in message for fact in (gpu.uuid, gpu.address, "SN0", "Xid48 at 20"))


async def test_a_gpu_that_needs_service_loses_its_pod_and_is_not_reset(api, agents, term):
    allow(api, "reboot")
    agents.start_pod("victim", "a")
    async with term():
        agents.fault("a", 0, "Xid64", "service")
        await reaches(agents, "Failed")
        await asyncio.sleep(120)
    assert (evictions(api), agents.resets, agents.reboots) == ({"victim"}, {}, {})


@pytest.mark.parametrize("reset", ["Refused", "useless"])
@pytest.mark.parametrize(("reboot", "end"), [("helps", "Recovered"), ("useless", "Failed")])
async def test_a_node_is_drained_and_rebooted_once(api, agents, term, reset, reboot, end):
    allow(api, "reboot")
    agents.reset, agents.reboot = reset, reboot
    agents.start_pod("neighbour", "a", 1)
    api.add(builders.pod("web", node="a", owner="ReplicaSet"))
    async with term():
        agents.fault("a")
        await reaches(agents, "Suspended")
        assert taints(api, "a") == {REPAIR_TAINT}
        await reaches(agents, end)
        await asyncio.sleep(300)
        assert not (holds(api))
        assert not (taints(api, "a"))
        assert not (spec_of(api).approved_reboot)
        # Neither a new fault nor another GPU's gets a second reboot within the day.
        agents.fault("a", 1, needs="reboot")
        await reaches(agents, "Failed", index=1)
    assert (agents.resets, agents.reboots) == ({"a": 1}, {"a": 1})
    assert evictions(api) == {"neighbour", "web"}


async def test_raising_up_to_goes_on_with_a_failed_repair(api, agents, term):
    agents.reset = "Refused"
    async with term():
        agents.fault("a")
        await reaches(agents, "Failed")
        allow(api, "reboot")
        await reaches(agents, "Recovered")
    assert (agents.resets, agents.reboots) == ({"a": 1}, {"a": 1})


async def test_a_reboot_that_never_begins_is_withdrawn(api, agents, term):
    allow(api, "reboot")
    agents.reboot = "ignored"
    async with term():
        agents.fault("a", needs="reboot")
        await until(lambda: spec_of(api).approved_reboot)
        await asyncio.sleep(REBOOT_SECONDS + 30)
    assert agents.step("a") == "Failed"
    assert not (holds(api))
    assert not (spec_of(api).approved_reboot)


async def test_reboots_take_turns_unless_they_cost_no_capacity(api, agents, term):
    allow(api, "reboot")
    api.add(*builders.gpu_machine("dead", "l4"), *builders.gpu_machine("big", *["l4"] * 16))
    async with term():
        agents.fault("a", needs="reboot")
        await reaches(agents, "Suspended")
        agents.fault("b", needs="reboot")
        agents.fault("dead", needs="reboot")
        await reaches(agents, "Suspended", "dead")
        assert holds(api) == {name: {Reason.REPAIR_REBOOT} for name in ("a", "dead")}
        assert api.events("RebootQueued", about="b")
        await reaches(agents, "Recovered", "b")
    assert agents.reboots == {"a": 1, "b": 1, "dead": 1}


@pytest.mark.parametrize(
    "pod",
    [
        builders.pod("blocker", node="a"),
        builders.pod("blocker", {GPU: 1}, node="a", owner="DaemonSet"),
    ],
    ids=["bare", "gpu daemon"],
)
async def test_a_blocked_reboot_evicts_nobody_and_holds_no_budget(api, agents, term, pod):
    allow(api, "reboot")
    api.add(pod, builders.pod("web", node="a", owner="ReplicaSet"))
    async with term():
        agents.fault("a", needs="reboot")
        await asyncio.sleep(120)
        assert (agents.step("a"), holds(api), evictions(api)) == ("WaitingForPods", {}, set())
        api.delete(kinds.POD, "blocker")
        await reaches(agents, "Recovered")


async def test_a_gpu_that_keeps_failing_is_reset_a_limited_number_of_times(api, agents, term):
    async with term():
        for _ in range(MAX_RESETS_PER_DAY):
            agents.fault("a")
            await reaches(agents, "Resetting")
            await reaches(agents, "Recovered")
        agents.fault("a")
        await reaches(agents, "Failed")
    assert agents.resets == {"a": MAX_RESETS_PER_DAY}


async def test_a_record_is_removed_after_a_day(api, agents, term, virtual_clock):
    async with term():
        agents.fault("a")
        await reaches(agents, "Recovered")
    async with leader(api, virtual_clock, Repair):
        await asyncio.sleep(DAY / 2)
        assert spec_of(api).repairs
        await asyncio.sleep(DAY / 2 + 2000)
    assert not spec_of(api).repairs


@pytest.mark.parametrize("after_write", [False, True], ids=["before", "after"])
async def test_the_controller_is_killed_at_each_write(api, agents, virtual_clock, after_write):
    allow(api, "reboot")
    agents.reset = "useless"
    agents.start_pod("victim", "a", 0)
    agents.start_pod("neighbour", "a", 1)
    agents.fault("a")
    kills, steps = 0, set()
    async with running(agents.run(), refuse_probes(api)):
        while agents.step("a") != "Recovered" or holds(api):
            # The next write hangs, having taken effect or not, and the controller is killed there.
            hangs = [
                api.fail(None, verb, times=1, after_write=after_write, manager=names.CONTROLLER)
                for verb in ("patch", "evict")
            ]
            async with leader(api, virtual_clock, Repair):
                await until(lambda hangs=hangs: any(each.hits for each in hangs))
            for each in hangs:
                each.clear()
            if not after_write:
                done = len(api.calls("patch") + api.calls("evict"))
                async with leader(api, virtual_clock, Repair):
                    await until(lambda n=done: len(api.calls("patch") + api.calls("evict")) > n)
            kills += 1
            steps.add(agents.step("a"))
            assert kills < 50
    assert steps >= {"Evicting", "Resetting", "Verifying", "Draining", "Rebooting", "Suspended"}
    assert (agents.resets, agents.reboots, taints(api, "a")) == ({"a": 1}, {"a": 1}, set())


async def test_deadlines_do_not_run_while_the_node_is_down(api, agents, term):
    agents.reset = "ignored"
    async with term():
        agents.fault("a")
        await reaches(agents, "Resetting")
        approved = spec_of(api).approved_resets
        agents.set_ready("a", False)
        await asyncio.sleep(RESET_SECONDS + 100)
        agents.set_ready("a", True)
        await asyncio.sleep(60)
    assert (agents.step("a"), spec_of(api).approved_resets) == ("Resetting", approved)


async def test_a_fleet_wide_fault_pauses_evictions_and_reboots(api, agents, term):
    allow(api, "reboot")
    for node in "ab":
        agents.start_pod(f"job-{node}", node)
    async with term():
        # The faults do not arrive at one instant.
        for node, index, needs in (("a", 0, "reset"), ("b", 0, "reset"), ("b", 1, "reboot")):
            agents.fault(node, index, needs=needs)
            await asyncio.sleep(1)
        await asyncio.sleep(1000)
        assert REGISTRY.get_sample_value("gpuyard_repair_paused") == 1
        assert {agents.step("a"), agents.step("b"), agents.step("b", 1)} == {"Paused"}
        assert api.events("FaultAlarm")
        assert api.events("RepairPaused")
    async with term():
        await asyncio.sleep(60)
        assert not (evictions(api))
        assert not (holds(api))
        assert not (agents.resets)
        quarantine = {agents.status("b").gpus[1].uuid: {"by": "me", "time": "now"}}
        api.patch(kinds.GPU_NODE, "b", {"spec": {"quarantine": quarantine}})
        await reaches(agents, "Recovered", "a")
        await reaches(agents, "Recovered", "b")
        assert REGISTRY.get_sample_value("gpuyard_repair_paused") == 0


@pytest.mark.parametrize("case", ["none", "excluded", "quarantined", "read-only", "old agent"])
async def test_these_gpus_are_never_repaired(api, agents, term, case):
    allow(api, "none" if case == "none" else "reboot", exclude=[0] * (case == "excluded"))
    agents.start_pod("victim", "a")
    agents.fault("a")
    if case == "quarantined":
        quarantine = {agents.status("a").gpus[0].uuid: {"by": "me", "time": "now"}}
        api.patch(kinds.GPU_NODE, "a", {"spec": {"quarantine": quarantine}})
    elif case == "read-only":
        api.patch(kinds.GPU_NODE, "a", {"status": {"readOnly": True}})
    elif case == "old agent":
        agents.change("a", 0, activeFaults=[])
    async with term():
        await asyncio.sleep(120)
    assert not (evictions(api))
    assert not (api.calls("patch"))


async def test_a_forged_status_evicts_no_pod_of_another_node(api, agents, term):
    agents.start_pod("elsewhere", "b")
    api.add(builders.pod("no-gpu", node="a", owner="ReplicaSet"))
    for pod in ("elsewhere", "no-gpu"):
        agents.allocate(pod, "a")
    agents.fault("a", needs="service")
    async with term():
        await asyncio.sleep(120)
    assert agents.step("a") == "Failed"
    assert not evictions(api)


async def test_a_reset_by_hand_is_not_followed_by_a_second(api, agents, term):
    agents.fault("a")
    request = {agents.status("a").gpus[0].uuid: {"id": "by-hand", "by": "me"}}
    api.patch(kinds.GPU_NODE, "a", {"spec": {"approvedResets": request}})
    async with term():
        await reaches(agents, "Recovered")
    assert agents.resets == {"a": 1}
    assert [each.by for each in spec_of(api).approved_resets.values()] == ["me"]
