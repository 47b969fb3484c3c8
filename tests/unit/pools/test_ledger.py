import pytest
from msgspec.structs import replace

from gpuyard.api import names
from gpuyard.api.meta import condition, timestamp
from gpuyard.api.pool import READY, PoolSpec
from gpuyard.clouds.provider import Cause, Failure, Machine, NodeGroup
from gpuyard.controller.autoscaler.state import PoolState
from gpuyard.kube.objects import GpuPool, Meta, Node
from gpuyard.snapshot import pools

NOW = 1_000_000
SPEC = PoolSpec(provider="sandbox", instance_type="l4:1", max=8)
STOCK_OUT = Failure(Cause.STOCK_OUT, "None left.", NOW + 5)


def ledger_of(*groups, nodes=None, pool=None):
    ledger = PoolState(pool or GpuPool(metadata=Meta(name="p"), spec=SPEC), (nodes or {}).get)
    ledger.read(groups, NOW)
    ledger.ready = condition(READY, True, "Scaled")
    return ledger


def group(size=0, *machines, name="a", **more):
    made = tuple(Machine(name=each, provider_id=each) for each in machines)
    return NodeGroup(name=name, size=size, machines=made, **more)


def node(name, arrived=False):
    return Node(Meta(name=name, annotations={names.ARRIVED_ANNOTATION: "x"} if arrived else {}))


def counts(ledger, now=NOW):
    status = ledger.view(now).status
    return status.size, status.ready, status.arriving


def closed(ledger, now=NOW):
    pool = ledger.view(now)
    return [
        why and why.reason for why in (pools.why_blocked(pool, g, now) for g in pool.status.groups)
    ]


def test_a_machine_is_arriving_from_its_order_until_its_node_is_marked():
    nodes = {"joined": node("joined"), "done": node("done", arrived=True)}
    ledger = ledger_of(group(4, "booting", "joined", "done"), nodes=nodes)
    assert counts(ledger) == (4, 1, 3)
    assert list(ledger.absent()) == ["joined"]


def test_an_order_counts_while_the_clouds_reads_lag_and_only_once_afterwards():
    ledger = ledger_of(group())
    ledger.order("a", 2, NOW)
    ledger.read([group()], NOW + 1)
    assert counts(ledger) == (2, 0, 2)
    ledger.read([group(2, "one")], NOW + 2)
    assert (counts(ledger), ledger.orders) == ((2, 0, 2), {})


def test_a_removed_machine_is_out_of_the_count_and_of_open_orders_while_reads_lag():
    ledger = ledger_of(group(2, "one", "two"))
    ledger.order("a", 1, NOW)
    ledger.take_out(ledger.member("one"), NOW)
    ledger.read([group(2, "one", "two")], NOW + 1)
    assert (ledger.size, ledger.orders["a"].size, ledger.member("one")) == (2, 2, None)


def test_a_deletion_that_was_accepted_and_did_not_happen_is_open_again():
    ledger = ledger_of(group(1, "one"))
    ledger.take_out(ledger.member("one"), NOW)
    ledger.read([group(1, "one")], NOW + 121)
    assert (ledger.size, bool(ledger.member("one"))) == (1, True)


def test_an_order_that_is_never_accepted_times_out_however_many_follow_it():
    ledger = ledger_of(group())
    for later in range(0, 901, 100):
        ledger.order("a", 1, NOW + later)
        ledger.read([group()], NOW + later)
    assert ledger.failure_of(group(), NOW + 901)


def test_a_machine_that_loses_its_node_gets_the_boot_timeout_and_is_no_failed_boot():
    nodes = {"old": node("old", arrived=True)}
    ledger = ledger_of(group(2, "old", "new"), nodes=nodes)

    def missing(later):
        return {member.machine.name: never for member, never in ledger.missing(NOW + later)}

    assert (missing(0), missing(899), missing(900)) == ({}, {}, {"new": True})
    nodes.clear()
    assert (missing(5000), missing(5900)) == ({"new": True}, {"new": True, "old": False})


def test_an_old_machine_gets_the_whole_boot_timeout_from_its_adoption_or_its_new_node():
    old = NodeGroup(name="a", size=1, machines=(Machine(name="m", provider_id="m", created=1),))
    pool = GpuPool(metadata=Meta(name="p", creation_timestamp=timestamp(NOW)), spec=SPEC)
    nodes = {"m": node("m")}
    ledger = ledger_of(old, nodes=nodes, pool=pool)
    assert ledger.deadline_of(ledger.member("m")) == NOW + 900
    nodes["m"] = Node(Meta(name="m", creation_timestamp=timestamp(NOW + 5000)))
    assert ledger.deadline_of(ledger.member("m")) == NOW + 5900


def test_back_offs_double_from_five_minutes_to_thirty():
    ledger, now, delays = ledger_of(group()), NOW, []
    for _ in range(5):
        assert ledger.back_off("a", STOCK_OUT, now)
        assert not ledger.back_off("a", STOCK_OUT, now + 1)
        retry_at = ledger.view(now).status.groups[0].retry_at
        assert closed(ledger, retry_at - 1) == [pools.BACKED_OFF]
        assert closed(ledger, retry_at) == [None]
        delays.append(retry_at - now)
        now = retry_at
    assert delays == [300, 600, 1200, 1800, 1800]


@pytest.mark.parametrize(("cause", "other"), [(Cause.STOCK_OUT, None), (Cause.QUOTA, "closed")])
def test_a_stock_out_closes_one_zone_and_a_quota_all(cause, other):
    ledger = ledger_of(group(1), group(name="b"))
    ledger.back_off("a", Failure(cause, "No."), NOW)
    assert [why and "closed" for why in closed(ledger)] == ["closed", other]
    assert counts(ledger) == (1, 0, 0)


def test_a_back_off_outlasts_a_restart_and_ends_with_retry():
    ledger = ledger_of(group())
    ledger.back_off("a", STOCK_OUT, NOW)
    again = ledger_of(group(), pool=ledger.view(NOW))
    assert closed(again) == [pools.BACKED_OFF]
    again.follow(replace(again.pool, spec=replace(SPEC, retry=1)))
    assert closed(again) == [None]


def test_a_failure_counts_once_and_not_if_it_is_older_than_the_order():
    short = group(1, failure=STOCK_OUT)
    ledger = ledger_of(short)
    assert ledger.failure_of(group(1, failure=replace(STOCK_OUT, time=NOW - 600)), NOW) is None
    assert ledger.failure_of(short, NOW + 6) == STOCK_OUT
    ledger.back_off("a", STOCK_OUT, NOW + 6)
    assert ledger.failure_of(short, NOW + 7) is None


def test_an_order_that_the_cloud_neither_fills_nor_refuses_fails_at_the_boot_timeout():
    ledger = ledger_of(group(1))
    assert ledger.failure_of(group(1), NOW + 900) is None
    assert "within 15m" in ledger.failure_of(group(1), NOW + 901).message


def test_the_third_boot_in_a_row_with_no_gpu_stops_the_pool_and_a_good_one_opens_it():
    ledger = ledger_of(group(4, "1", "2", "3", "4"))
    for name in "122":
        ledger.condemn(ledger.member(name), "No driver.")
    assert (closed(ledger), counts(ledger)) == ([None], (4, 0, 2))
    ledger.condemn(ledger.member("3"), "No driver.")
    assert closed(ledger) == [pools.STOPPED]
    ledger.welcome(ledger.member("4"), NOW)
    assert closed(ledger) == [None]
