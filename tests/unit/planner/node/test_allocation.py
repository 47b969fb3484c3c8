from collections import Counter
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuyard.agent.status.replica_shortfalls import shortfalls
from gpuyard.model.allocations import DeviceAllocation
from gpuyard.model.devices import advertised_devices
from gpuyard.planner.node.allocation import best_connected, prefer, refusal
from tests.unit.model.machines import machine, policy


@st.composite
def requests(draw, most):
    free = [str(n) for n in range(draw(st.integers(1, most)))]
    scores = {frozenset(p): draw(st.sampled_from([10, 50, 450])) for p in combinations(free, 2)}
    size = draw(st.integers(1, len(free)))
    return free, draw(st.lists(st.sampled_from(free), max_size=size, unique=True)), size, scores


@given(requests(8))
def test_on_up_to_eight_gpus_no_group_is_better_connected(request):
    free, required, size, scores = request

    def score(group):
        return sum(scores[frozenset(pair)] for pair in combinations(group, 2))

    groups = (group for group in combinations(free, size) if set(required) <= set(group))
    assert score(best_connected(*request)) == max(map(score, groups))


@given(requests(16))
def test_the_answer_has_the_size_and_the_required_devices(request):
    free, required, size, _ = request
    chosen = best_connected(*request)
    assert len(set(chosen)) == len(chosen) == size
    assert set(required) <= set(chosen) <= set(free)


def test_one_gpu_comes_from_a_pair_that_is_already_broken():
    assert best_connected(["a", "b", "c"], [], 1, {frozenset("ab"): 450}) == ["c"]


def replicas(**rule):
    rules = [{"resource": "nvidia.com/gpu", "replicas": 3, **rule}]
    return advertised_devices(machine("t4", "t4"), policy(sharing=rules).spec).devices


@pytest.mark.parametrize(("placement", "card"), [("spread", -1), ("packed", 0)])
def test_placement_picks_the_emptiest_or_the_fullest_card(placement, card):
    _, *free = replicas(placement=placement)
    assert prefer(free, [], 1, [])[0].uuid == free[card].uuid


def test_two_replicas_come_from_two_cards_even_when_packed():
    chosen = prefer(replicas(placement="packed"), [], 2, [])
    assert len({device.uuid for device in chosen}) == 2
    assert not refusal(chosen)


def test_more_replicas_than_cards_are_granted_and_spread_evenly():
    chosen = prefer(replicas(), [], 4, [])
    assert list(Counter(device.uuid for device in chosen).values()) == [2, 2]
    assert not refusal(chosen)


def test_several_replicas_are_refused_under_limit_one():
    assert "limit of one" in refusal(replicas(limitOne=True)[2:4])


def test_several_replicas_avoid_a_card_that_has_limit_one():
    rule = {"resource": "nvidia.com/gpu", "replicas": 3}
    rules = [rule | {"gpus": [0], "limitOne": True}, rule | {"gpus": [1]}]
    free = advertised_devices(machine("t4", "t4"), policy(sharing=rules).spec).devices
    assert not refusal(prefer(free, [], 2, []))


def test_only_a_container_with_several_replicas_of_one_card_gets_an_event():
    def holding(pod, container, *ids):
        return [DeviceAllocation(pod=pod, container=container, resource="r", id=id) for id in ids]

    holders = [
        *holding("a/short", "main", "GPU-1::0", "GPU-1::1", "GPU-2::0"),
        *holding("a/distinct", "main", "GPU-1::2", "GPU-2::1"),
        *holding("a/distinct", "sidecar", "GPU-1::3"),
    ]
    (event,) = shortfalls(holders)
    assert (event.reason, event.pods) == ("FewerGpusThanRequested", ("a/short",))
