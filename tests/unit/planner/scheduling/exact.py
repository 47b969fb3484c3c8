"""Seeded snapshots, and the most that any placement could do with one, by HiGHS."""

import random
from collections import defaultdict
from typing import NamedTuple

import highspy

from gpuyard.planner.scheduling import DeviceUse, plan
from tests.unit.planner.scheduling.builders import NOW, PLAIN, node_with, pod, random_card, resource

# Eighths of a card's memory.
SIZES = dict(zip((*PLAIN, "gpu"), (1, 2, 2, 4, 4, 8, 8), strict=True))
_ODDS = (6, 2, 4, 4, 2, 1, 2)


class Snapshot(NamedTuple):
    cards: dict
    nodes: list
    pods: list


def snapshot(seed):
    """Two to four nodes of part-used H100s, and new pods that ask for 50 to 200% of the room.

    CPU is sometimes short. One pod in six selects a zone, and one in ten needs two devices.
    """
    chance = random.Random(seed)
    cards = {
        f"node-{n}": [random_card(chance, held=0.45) for _ in range(chance.choice((2, 4, 8)))]
        for n in range(chance.randint(2, 4))
    }
    zones = {name: {"zone": "ab"[n % 2]} for n, name in enumerate(cards)}
    cpus = {name: 12_000 * len(some) for name, some in cards.items()}
    room = sum(8 - len(_used_memory_slices(*each)) for some in cards.values() for each in some)
    pods, left = [], max(room, 1) * chance.uniform(0.5, 2)
    while left > 0 or not pods:
        devices = chance.choices(list(SIZES), _ODDS) * (1 + (chance.random() < 0.1))
        size = sum(map(SIZES.get, devices))
        cpu = {"cpu": size * chance.choice((500, 1000, 2000, 3000))}
        selector = {"zone": chance.choice("ab")} if chance.random() < 1 / 6 else {}
        left -= size
        for name in cards:
            allowed = selector.items() <= zones[name].items() and cpus[name] >= cpu["cpu"]
            if allowed and _bind(devices, cards[name]):
                cpus[name] -= cpu["cpu"]
                break
        else:
            age = {"created": NOW - chance.uniform(0, 10)}
            pods.append(pod(*devices, key=str(len(pods)), asks=cpu, node_selector=selector, **age))
    nodes = [node_with(*cards[n], name=n, labels=zones[n], free={"cpu": cpus[n]}) for n in cards]
    return Snapshot(cards, nodes, pods)


def _bind(devices, cards):
    """The scheduler's part: a pod that fits on free devices never waits."""
    free = []
    for gpu, uses in cards:
        named = {i.slices[0].uuid: i.profile for i in gpu.instances} or {gpu.uuid: "gpu"}
        free += [(uses, u) for u, name in named.items() if name == devices[0] and u not in uses]
    if len(free) < len(devices):
        return False
    for uses, uuid in free[: len(devices)]:
        uses[uuid] = [DeviceUse(NOW)]
    return True


def capacity(pods):
    return sum(each.requests.get(resource(n), 0) * SIZES[n] for each in pods for n in SIZES)


def planned(snapshot):
    expected = plan(snapshot.pods, snapshot.nodes, NOW).expected
    return capacity(each for each in snapshot.pods if each.key in expected)


def optimum(snapshot):
    """It may use all room that is not held, whichever free slices lie there now."""
    solver = highspy.Highs()
    solver.silent()
    solver.setOptionValue("threads", 1)
    gain, homes = [], defaultdict(list)
    for node in snapshot.nodes:
        supply = _add_cards(solver, snapshot.cards[node.name])
        allowed = [
            each for each in snapshot.pods if each.node_selector.items() <= node.labels.items()
        ]
        here = [(each, solver.addBinary()) for each in allowed]
        for name in ("cpu", *map(resource, SIZES)):
            if asked := [p.requests[name] * there for p, there in here if name in p.requests]:
                solver.addConstr(sum(asked) - sum(supply[name]) <= node.free.get(name, 0))
        for each, there in here:
            homes[each.key].append(there)
            gain.append(capacity([each]) * there)
    for choices in homes.values():
        solver.addConstr(sum(choices) <= 1)
    if not gain:
        return 0
    solver.maximize(sum(gain))
    assert solver.getModelStatus() == highspy.HighsModelStatus.kOptimal
    return round(solver.getObjectiveValue())


def _add_cards(solver, cards):
    """A variable for each place that a device could take, by resource."""
    supply = defaultdict(list)
    for gpu, uses in cards:
        places = [(p.name, at) for p in gpu.profiles if p.name in SIZES for at in p.starts]
        held, covering = _used_memory_slices(gpu, uses), defaultdict(list)
        for name, start in (*places, ("gpu", 0)):
            if not held & (cells := set(range(start, start + SIZES[name]))):
                supply[resource(name)].append(made := solver.addBinary())
                for cell in cells:
                    covering[cell].append(made)
        for overlapping in covering.values():
            solver.addConstr(sum(overlapping) <= 1)
    return supply


def _used_memory_slices(gpu, uses):
    if gpu.uuid in uses:
        return set(range(8))
    held = (each for each in gpu.instances if each.slices[0].uuid in uses)
    return {cell for each in held for cell in range(each.start, each.start + each.size)}
