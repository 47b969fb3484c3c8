"""`status`, `doctor` and `why` say the same of a faulty GPU, and the controller then does that."""

import asyncio
from typing import NamedTuple

import pytest

from gpuyard.api import names
from gpuyard.api.repair import RepairStep, repair_reboot_id
from gpuyard.cli.commands import status
from gpuyard.controller.manager import run_controllers
from gpuyard.controller.state.informers import Informers
from gpuyard.diagnose import cluster_view, repairs
from gpuyard.diagnose.doctor import cluster as doctor
from gpuyard.diagnose.why import why
from gpuyard.kube import kinds
from tests.exposition import scrape_this_process
from tests.memory import builders
from tests.memory.tasks import running

GPU, SLICE = names.GPU_RESOURCE, "nvidia.com/mig-2g.12gb"
BOOT = "first-boot"
HEAT = {"reason": "ThermalSlowdown", "needs": "retest", "endedWork": False}
SERVICE = {"reason": "Xid64", "needs": "service"}
KEEP = {"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}}


class Case(NamedTuple):
    """The node `a` has one GPU with a fault, by default Xid 48, and a pod waits for that GPU."""

    step: RepairStep
    # What the controller does within half a minute: "evict", "reset", "reboot" or nothing.
    action: str = ""
    # A command or a name that the user's next step must have. With "", there is no such step.
    advice: str = ""
    # The step after that half minute, if it differs.
    then: str = ""
    fault: dict | None = None
    on_slice: bool = False
    # The options of the pod that holds the faulty device, if there is one.
    holder: dict | None = None
    up_to: str = ""
    # The state of a reset that the controller has approved.
    reset: str = ""
    also: str = ""


OWNED = {"owner": "ReplicaSet"}
CASES = {
    "an idle GPU": Case("Resetting", "reset"),
    "a pod with a controller": Case("Evicting", "evict", holder=OWNED),
    "a bare pod": Case("WaitingForPods", holder={}),
    "a pod that is not to be disrupted": Case("WaitingForPods", holder=OWNED | {"patch": KEEP}),
    "a blocking budget": Case("Evicting", advice="EvictionRefused", holder=OWNED, also="budget"),
    "heat": Case("Retesting", fault=HEAT, holder=OWNED),
    "a running reset": Case("Resetting", reset="Running"),
    "a finished reset": Case("Verifying", reset="Succeeded"),
    "a refused reset": Case("Failed", advice="gpu release a 0", reset="Refused"),
    "upTo reset": Case("Failed", advice="reboot", fault={"needs": "reboot"}, up_to="reset"),
    "upTo reboot": Case("Draining", "reboot", then="Rebooting", reset="Refused", up_to="reboot"),
    "upTo none": Case("NotAllowed", advice="gpu reset a 0", holder=OWNED, up_to="none"),
    "upTo none, service": Case("NotAllowed", advice="serial S123", fault=SERVICE, up_to="none"),
    "service": Case("Failed", advice="serial S123", fault=SERVICE),
    "a slice that needs service": Case(
        "Failed", advice="gpu release a 0", fault=SERVICE, on_slice=True
    ),
    "a slice's pod": Case("Evicting", "evict", holder=OWNED, on_slice=True),
    "a slice's neighbour": Case("WaitingForPods", on_slice=True, also="neighbour"),
    "paused": Case("Paused", holder=OWNED, also="other faults"),
    "read-only": Case("NotAllowed", advice="reboot", holder=OWNED, also="read-only"),
    "quarantined": Case("NotAllowed", advice="gpu release a 0", holder=OWNED, also="quarantine"),
    "quarantined, service": Case("NotAllowed", advice="S123", fault=SERVICE, also="quarantine"),
    "a node that is down": Case("Suspended", holder=OWNED, also="node down"),
    "no controller, a pod": Case("Suspended", advice="deployment", holder=OWNED, also="stopped"),
    "no controller, idle": Case("Suspended", advice="deployment", also="stopped"),
    "no controller, a running reset": Case("Resetting", reset="Running", also="stopped"),
}


@pytest.fixture
def api(api_server, virtual_clock, monkeypatch):
    for module in (repairs, cluster_view):
        monkeypatch.setattr(module, "time", virtual_clock)
    api_server.now = int(virtual_clock.time())
    return api_server


def add_faulty_node(api, name, case):
    """Adds the node as its agent would report it. Returns the GPU's UUID and its slices'."""
    api.add(*builders.gpu_machine(name, ("a30", {"2g.12gb": 2}) if case.on_slice else "a30"))
    (gpu,) = api.get(kinds.GPU_NODE, name)["status"]["gpus"]
    slices = [each["slices"][0]["uuid"] for each in gpu.get("instances", ())]
    fault = {"reason": "Xid48", "since": api.now, "needs": "reset", "endedWork": True}
    fault |= case.fault or {}
    gpu |= {"serial": "S123", "fault": fault["reason"], "faultSince": api.now}
    if case.on_slice:
        fault["migDevice"], gpu["withheld"] = slices[0], {slices[0]: fault["reason"]}
    else:
        gpu |= {"state": "Unusable", "reason": fault["reason"], "message": "It has failed."}
    gpu["activeFaults"] = [fault]
    if case.reset:
        gpu["lastReset"] = {"id": "repair-1", "state": case.reset}
    left = {SLICE: 1} if case.on_slice else {GPU: 0}
    api.patch(kinds.GPU_NODE, name, {"status": {"gpus": [gpu], "bootId": BOOT, "resources": left}})
    api.patch(kinds.NODE, name, {"status": {"allocatable": {r: str(n) for r, n in left.items()}}})
    return gpu["uuid"], slices


def arrange(api, case):
    uuid, slices = add_faulty_node(api, "a", case)
    resource, spec, report = SLICE if case.on_slice else GPU, {}, {"holders": {}}
    api.add(builders.node("system"))
    if case.also != "stopped":
        labels = {"app.kubernetes.io/name": names.CONTROLLER}
        api.add(builders.pod("leader", node="system", namespace=names.NAMESPACE, labels=labels))
    only_here = {"spec": {"nodeSelector": {"kubernetes.io/hostname": "a"}}}
    wanted = 2 if case.on_slice and case.also != "neighbour" else 1
    api.add(builders.pod("pending", {resource: wanted}, patch=only_here))
    if case.holder is not None:
        api.add(builders.pod("holder", {resource: 1}, node="a", labels={"a": "b"}, **case.holder))
        report["holders"][slices[0] if case.on_slice else uuid] = ["default/holder"]
    if case.up_to:
        api.add(builders.gpu_policy("default", repair={"upTo": case.up_to}))
        report["policy"] = {"name": "default", "generation": 1}
    if case.reset:
        record = {"step": "Resetting", "since": api.now, "resetId": "repair-1"}
        spec = {"repairs": {uuid: record}, "approvedResets": {uuid: {"id": "repair-1"}}}
    match case.also:
        case "budget":
            api.add(builders.disruption_budget("budget", {"a": "b"}))
        case "neighbour":
            api.add(builders.pod("neighbour", {SLICE: 1}, node="a", **OWNED))
            report["holders"][slices[1]] = ["default/neighbour"]
        case "other faults":
            for name in "bcd":
                add_faulty_node(api, name, case)
        case "read-only":
            report["readOnly"] = True
        case "quarantine":
            spec["quarantine"] = {uuid: {"by": "admin", "time": "2025-01-01T00:00:00Z"}}
        case "node down":
            down = [{"type": "Ready", "status": "False"}]
            api.patch(kinds.NODE, "a", {"status": {"conditions": down}})
    api.patch(kinds.GPU_NODE, "a", {"spec": spec, "status": report})
    return uuid


async def agreed_description(api, uuid):
    """The description that `status` has, once every command is seen to give it."""
    client = api.client()
    reports, _ = await status.read(client, ["a"])
    described = reports[0].repairs[uuid]
    said = f"{described.message} {described.next_step}"
    assert "".join(said.split()) in "".join(
        word for line in status.draw(reports) for word in line.plain.split()
    )

    (check,) = (each for each in await doctor.examine(client) if each.name == "GPUs")
    (finding,) = (each for each in check.findings if "a" in each.where)
    assert (finding.message, finding.next_step) == (described.message, described.next_step)
    assert finding.reason == reports[0].status.gpus[0].fault

    for pod in api.objects(kinds.POD):
        if pod["metadata"]["namespace"] == "default":
            answer = await why(client, "default", name := pod["metadata"]["name"])
            assert described.message in answer.cause, name
            assert answer.ok == (name == "neighbour")
            assert answer.reason == "NodeDown" or described.next_step in answer.fix
    return described


def actions(api, uuid, case):
    """What has been done to the node and its pods."""
    spec = api.get(kinds.GPU_NODE, "a").get("spec", {})
    done = {
        "evict": any("deletionTimestamp" in pod["metadata"] for pod in api.objects(kinds.POD)),
        "reset": uuid in spec.get("approvedResets", {}) and not case.reset,
        "reboot": spec.get("approvedReboot") == repair_reboot_id(BOOT),
    }
    return " ".join(action for action, happened in done.items() if happened)


async def refuse_probe_pods(api):
    """Stands in for the scheduler, whose refusal of a probe pod lets a reboot go ahead."""
    while True:
        await asyncio.sleep(1)
        for pod in api.objects(kinds.POD, fields="spec.nodeName="):
            meta, refused = pod["metadata"], {"status": builders.pod("any")["status"]}
            api.patch(kinds.POD, meta["name"], refused, namespace=meta["namespace"])


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
async def test_the_commands_agree_with_each_other_and_with_the_controller(api, virtual_clock, case):
    uuid = arrange(api, case)
    before = await agreed_description(api, uuid)
    assert before.step == case.step
    assert bool(before.evicts) == (case.step == "Evicting")

    informers = Informers(api.client(), builders.IMAGE, clock=virtual_clock)
    controller = [] if case.also == "stopped" else [run_controllers(informers)]
    async with running(*controller, refuse_probe_pods(api)):
        await asyncio.sleep(30)
        after = await agreed_description(api, uuid)
        exported = scrape_this_process().by("step", "gpuyard_gpu_repair", Hostname="a")
    assert (after.step, actions(api, uuid, case)) == (case.then or case.step, case.action)
    assert case.advice in after.next_step
    assert bool(case.advice) == bool(after.next_step)
    assert exported == ({after.step: 1} if controller else {})


def test_the_table_has_every_step():
    covered = {step for case in CASES.values() for step in (case.step, case.then)}
    assert set(RepairStep.__args__) - covered == {"Recovered"}


async def test_a_recovered_gpu_is_not_mentioned(api):
    uuid = arrange(api, CASES["a finished reset"])
    api.patch(kinds.GPU_NODE, "a", {"status": builders.gpu_node("a", "a30")["status"]})
    (report,), _ = await status.read(api.client(), ["a"])
    assert (uuid in report.spec.repairs, report.repairs) == (True, {})


@pytest.mark.parametrize(("scaler", "replaced"), [("gpuyard", True), ("cluster-autoscaler", False)])
async def test_only_a_pool_that_gpuyard_scales_is_said_to_replace_the_node(api, scaler, replaced):
    uuid = arrange(api, CASES["service"])
    api.add(builders.gpu_pool("p", provider="sandbox", instanceType="l4:1", max=1, scaler=scaler))
    api.patch(kinds.NODE, "a", {"metadata": {"labels": {names.POOL_LABEL: "p"}}})
    (report,), _ = await status.read(api.client(), ["a"])
    assert ("Pool p replaces" in report.repairs[uuid].progress) == replaced


async def test_status_shows_the_stored_step_to_an_account_that_may_not_list_policies(api):
    uuid = arrange(api, CASES["a running reset"])
    api.fail(403, "list", kinds.GPU_POLICY)
    (report,), _ = await status.read(api.client(), ["a"])
    assert report.repairs[uuid].step == "Resetting"
    assert "GpuPolicies" in report.repairs[uuid].next_step
