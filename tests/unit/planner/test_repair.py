"""Properties of the repair planner, over seeded random histories of one node."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from gpuyard.api.gpunode import GpuNodeSpec, GpuNodeStatus, GpuStatus, ManualAction
from gpuyard.api.mig import Instance, Slice
from gpuyard.api.policy import PolicySpec, RepairSettings
from gpuyard.api.repair import FaultStatus, ResetStatus
from gpuyard.planner import repair
from gpuyard.planner.repair import DAY, Holder, RepairInput

START = 1_800_000_000
SLICES = ("MIG-a", "MIG-b")
# By device, the GPU that it is or belongs to.
DEVICES = {"GPU-0": "GPU-0", "MIG-a": "GPU-1", "MIG-b": "GPU-1"}


def new_node():
    slices = tuple(Slice(name="1c.2g.12gb", uuid=uuid, id=0, compute_slices=1) for uuid in SLICES)
    instance = Instance(profile="2g.12gb", id=1, start=0, size=2, slices=slices)
    gpus = tuple(
        GpuStatus(address=str(n), state="Ready", reason="Passed", uuid=f"GPU-{n}", instances=parts)
        for n, parts in enumerate([(), (instance,)])
    )
    status = GpuNodeStatus(gpus=gpus, boot_id="0")
    return RepairInput(spec=GpuNodeSpec(), status=status, policy=PolicySpec(), now=START)


def with_gpu(node, uuid, **fields):
    gpus = tuple(replace(gpu, **fields) if gpu.uuid == uuid else gpu for gpu in node.status.gpus)
    return replace(node, status=replace(node.status, gpus=gpus))


def after_random_event(node, rng):
    device = rng.choice(list(DEVICES))
    uuid, status = DEVICES[device], node.status
    record = node.spec.repairs.get(uuid)
    match rng.choice(["fault", "clear", "pod", "end", "end", "reset", "reset", "boot", "setting"]):
        case "fault":
            fault = FaultStatus(
                reason="Xid",
                since=int(node.now),
                needs=rng.choice(["retest", "reset", "reset", "reset", "reboot", "service"]),
                ended_work=rng.random() < 0.7,
                mig_device=device if device in SLICES and rng.random() < 0.7 else "",
            )
            return with_gpu(node, uuid, fault="Xid", active_faults=(fault,), state="Unusable")
        case "clear":
            return with_gpu(node, uuid, fault="", active_faults=(), state="Ready")
        case "pod":
            key, protection = f"ns/{rng.random()}", rng.choice(["", "", "is bare"])
            holders = status.holders | {
                device: (*status.holders.get(device, ()), key, "ns/foreign")
            }
            pod = Holder(started=rng.choice([node.now, node.now, None]), protection=protection)
            return replace(
                node, pods={**node.pods, key: pod}, status=replace(status, holders=holders)
            )
        case "end":
            return replace(node, pods={}, status=replace(status, holders={}))
        case "reset" if record and record.reset_id:
            state = rng.choice(["Waiting", "Running", "Succeeded", "Refused", "Failed"])
            last = next(gpu.last_reset for gpu in status.gpus if gpu.uuid == uuid)
            if not (last and last.id == record.reset_id and last.state != "Waiting"):
                return with_gpu(node, uuid, last_reset=ResetStatus(id=record.reset_id, state=state))
        case "boot":
            return replace(node, status=replace(status, boot_id=str(node.now)))
        case "setting":
            up_to = rng.choice(["none", "reset", "reboot", "reboot", "reboot"])
            quarantine = {uuid: ManualAction(by="me", time="")} if rng.random() < 0.1 else {}
            return replace(
                node,
                policy=PolicySpec(repair=RepairSettings(up_to=up_to)),
                spec=replace(node.spec, quarantine=quarantine),
                status=replace(status, read_only=rng.random() < 0.1),
                paused=rng.random() < 0.15,
                unavailable="Down." * (rng.random() < 0.15),
                drain_veto="No." * (rng.random() < 0.15),
            )
    return node


def check_plan(node, plan):
    gpu, before = plan.gpu, node.spec.repairs.get(plan.gpu.uuid)
    up_to = node.policy.repair.up_to
    forbidden = up_to == "none" or node.status.read_only or gpu.uuid in node.spec.quarantine
    new_reset = plan.reset and plan.reset != (before and before.reset_id)
    on_gpu = {k for d, keys in node.status.holders.items() if DEVICES[d] == gpu.uuid for k in keys}
    in_use = on_gpu & node.pods.keys()
    if plan.evict or new_reset or plan.step == "Draining":
        assert not forbidden
        assert not (node.unavailable)
        assert plan.record
        assert not all(map(repair.is_warning, gpu.active_faults))
    for key in plan.evict:
        (fault,), pod = gpu.active_faults, node.pods[key]
        assert key in (node.status.holders[fault.mig_device] if fault.mig_device else on_gpu)
        assert fault.ended_work
        assert pod.started <= fault.since
        assert not (pod.protection)
        assert not (node.paused)
    if new_reset:
        assert not in_use
        assert plan.record.reset_id == plan.reset
    if plan.step == "Draining":
        assert up_to == "reboot"
        assert not (node.paused)
        assert not (node.drain_veto)
        assert not (in_use and gpu.active_faults[0].mig_device)
    assert not (forbidden and (plan.reset or plan.arriving))


@pytest.mark.parametrize("seed", range(5))
def test_no_history_breaks_a_rule_or_a_limit(seed):
    rng, steps = random.Random(seed), Counter()
    for _ in range(12):
        node, begun, reboots = new_node(), set(), 0
        while node.now < START + DAY / 4:
            node = after_random_event(node, rng)
            plans = repair.plan_repairs(node)
            records = repair.next_records(node, plans)
            for uuid, plan in plans.items():
                check_plan(node, plan)
                steps[plan.step] += 1
                if (last := plan.gpu.last_reset) and last.state != "Waiting":
                    begun.add((uuid, last.id))
            draining = [uuid for uuid, plan in plans.items() if plan.step == "Draining"]
            for uuid in draining:
                records[uuid] = repair.with_reboot(records[uuid], node.status.boot_id, node.now)
            reboots += bool(draining)
            node = replace(node, spec=replace(node.spec, repairs=records))
            # Storing a plan must not lead to an endless series of writes.
            again = node
            for _ in range(3):
                stored = repair.next_records(again, repair.plan_repairs(again))
                last_spec, again = (
                    again.spec,
                    replace(again, spec=replace(again.spec, repairs=stored)),
                )
            assert again.spec == last_spec
            node = replace(node, now=node.now + rng.choice([1, 5, 30, 70, 400]))
        assert reboots <= 1
        assert (
            max(Counter(uuid for uuid, _ in begun).values(), default=0) <= repair.MAX_RESETS_PER_DAY
        )
    assert len(steps) == 12, steps


@pytest.mark.parametrize(
    ("keys", "said"), [(("a/b",), "pod a/b"), (("a/b", "a/c"), "pods a/b, a/c")]
)
def test_a_step_names_one_pod_or_several(keys, said):
    fault = FaultStatus(reason="Xid", since=START - 60, needs="reset", ended_work=True)
    node = with_gpu(new_node(), "GPU-0", fault="Xid", active_faults=(fault,), state="Unusable")
    node = replace(
        node,
        pods=dict.fromkeys(keys, Holder(started=START - 90, protection="")),
        status=replace(node.status, holders={"GPU-0": keys}),
    )
    assert f"Repair evicts {said} as soon as" in repr(repair.plan_repairs(node))


@pytest.mark.parametrize(("neighbour", "step"), [("Running", "Verifying"), ("Succeeded", "Failed")])
def test_a_gpus_time_to_pass_its_check_does_not_run_during_anothers_reset(neighbour, step):
    def advance(node, seconds):
        node = replace(node, now=node.now + seconds)
        records = repair.next_records(node, repair.plan_repairs(node))
        return replace(node, spec=replace(node.spec, repairs=records))

    fault = FaultStatus(reason="Xid", since=START, needs="reset", ended_work=True)
    node = with_gpu(new_node(), "GPU-0", fault="Xid", active_faults=(fault,), state="Unusable")
    node = advance(node, 5)
    done = ResetStatus(id=node.spec.repairs["GPU-0"].reset_id, state="Succeeded")
    node = with_gpu(node, "GPU-0", last_reset=done, active_faults=(replace(fault, needs="retest"),))
    node = with_gpu(node, "GPU-1", last_reset=ResetStatus(id="other", state=neighbour))
    for _ in range(100):
        node = advance(node, 5)
    assert node.spec.repairs["GPU-0"].step == step
