"""The oracle is the simulator, whose rules of placement share no code with the planner."""

import copy
from collections import Counter, defaultdict
from functools import cache
from itertools import combinations_with_replacement

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from gpuyard.api.mig import Instance, MigConfig, Slice
from gpuyard.model import catalog
from gpuyard.model.layouts import LayoutError
from gpuyard.model.profiles import slice_counts
from gpuyard.planner.mig import steps
from gpuyard.planner.mig.changes import after, plan
from gpuyard.sandbox.simulator import mig, partition, topology

MODELS = [model for model in catalog.MODELS if catalog.card(model).gpu.mig_capable]


def cut(model, *names):
    [card], _ = topology.build([model], "planner")
    return card, partition.apply(card, names)


def described(card):
    instances = tuple(
        Instance(
            id=each["id"],
            profile=each["profile"]["name"],
            start=each["start"],
            size=each["profile"]["size"],
            slices=tuple(
                Slice(
                    uuid=f"MIG-{part['serial']}",
                    name=mig.device_name(each["profile"], part["slices"]),
                    id=part["id"],
                    compute_slices=part["slices"],
                )
                for part in each["computes"]
            ),
        )
        for each in card["instances"]
    )
    return replace(catalog.card(card["model"]).gpu, mig_enabled=True, instances=instances)


def uuids(gpu):
    return [each.uuid for instance in gpu.instances for each in instance.slices]


def places(gpu):
    return frozenset((each.profile, each.start) for each in gpu.instances)


def carry_out(card, todo):
    """The simulator raises at a step that a card would refuse."""
    profiles = {each["name"]: each for each in mig.table(card)["profiles"]}
    for step in todo:
        at = {(each["profile"]["name"], each["start"]): each for each in card["instances"]}
        match step:
            case steps.DestroySlice(uuid=uuid):
                [(home, part)] = [p for p in mig.devices(card) if f"MIG-{p[1]['serial']}" == uuid]
                home["computes"].remove(part)
            case steps.DestroyInstance(profile, start):
                assert not at[profile.name, start]["computes"]
                card["instances"].remove(at[profile.name, start])
            case steps.CreateInstance(profile, start):
                mig.create_instance(card, profiles[profile.name], start)
            case steps.CreateSlice(profile, start, size, count):
                home = at[profile.name, start]
                mig.create_compute(card, home, size)
                assert sum(part["slices"] == size for part in home["computes"]) == count
            case _:
                pytest.fail(f"unexpected: {step}")


@cache
def every_state(model):
    """Each set of instances that the card can hold, with its room for each profile, by counts."""
    card, _ = cut(model)
    profiles = sorted(mig.table(card)["profiles"], key=lambda p: (-p["size"], -p["slices"]))
    found = defaultdict(dict)

    def visit(least):
        state = frozenset((each["profile"]["name"], each["start"]) for each in card["instances"])
        free = [mig.free_starts(card, profile) for profile in profiles]
        found[tuple(sorted(name for name, _ in state))][state] = [len(each) for each in free]
        for profile, starts in zip(profiles, free, strict=True):
            for start in (start for start in starts if start >= least):
                mig.create_instance(card, profile, start)
                visit(start)
                card["instances"].pop()

    visit(0)
    return dict(found)


@st.composite
def split_cards(draw, model):
    """Cut at random, with split and empty instances whose slices may lie anywhere."""
    card, _ = cut(model)
    for profile in draw(st.lists(st.sampled_from(mig.table(card)["profiles"]), max_size=6)):
        if starts := mig.free_starts(card, profile):
            home = mig.create_instance(card, profile, draw(st.sampled_from(starts)))
            sizes = [size for size in mig.COMPUTE_PROFILES if size <= profile["slices"]]
            for size in draw(st.lists(st.sampled_from(sizes), max_size=4)):
                if free := mig.free_compute_starts(home, size):
                    mig.create_compute(card, home, size, draw(st.sampled_from(free)))
    return card


def some_of(data, items):
    return {item for item in items if data.draw(st.booleans())}


@pytest.mark.parametrize("model", MODELS)
@given(data=st.data())
def test_the_plan_is_the_best_that_brute_force_finds(model, data):
    states = every_state(model)
    layouts = st.sampled_from(sorted(states))
    old = data.draw(st.sampled_from(list(states[data.draw(layouts)])))
    names = data.draw(layouts)
    gpu = described(cut(model, *(f"{name}@{start}" for name, start in sorted(old)))[0])
    busy = some_of(data, uuids(gpu))
    held = {(each.profile, each.start) for each in gpu.instances if each.slices[0].uuid in busy}

    def cost(state):
        return len(held - state), len(old ^ state), [-room for room in states[names][state]]

    planned = plan(gpu, MigConfig(mig=True, slices=Counter(names)), busy)
    new = places(after(gpu, planned))
    assert cost(new) == min(map(cost, states[names]))
    assert (len(planned.blocked_by), len(planned.to_destroy)) == (len(held - new), len(old - new))
    if not planned.blocked_by:
        assert len(planned.steps) == 2 * len(old ^ new)


@pytest.mark.parametrize("model", ["a30", "a100-40gb", "h100-80gb"])
def test_exactly_the_layouts_that_a_card_can_hold_are_accepted(model):
    gpu, states = catalog.card(model).gpu, every_state(model)
    names = sorted(profile.name for profile in gpu.profiles)
    edge = {tuple(sorted((*each, name))) for each in states for name in names}
    for layout in edge:
        wanted = MigConfig(mig=True, slices=Counter(layout))
        if layout in states:
            assert places(after(gpu, plan(gpu, wanted))) in states[layout]
        else:
            with pytest.raises(LayoutError, match="cannot hold"):
                plan(gpu, wanted)


def test_exactly_the_splits_that_an_instance_can_hold_are_accepted():
    def fits(card, home, sizes):
        for start in mig.free_compute_starts(home, sizes[0]) if sizes else ():
            mig.create_compute(card, home, sizes[0], start)
            if fits(card, home, sizes[1:]):
                return True
            home["computes"].pop()
        return not sizes

    for count in range(1, 8):
        for sizes in combinations_with_replacement((4, 3, 2, 1), count):
            card, _ = cut("a100-40gb", "7g.40gb")
            card["instances"][0]["computes"].clear()
            trial = copy.deepcopy(card)
            wanted = MigConfig(mig=True, slices=Counter(f"{size}c.7g.40gb" for size in sizes))
            if fits(trial, trial["instances"][0], sizes):
                carry_out(card, plan(described(card), wanted).steps)
                assert slice_counts(described(card)) == wanted.slices
            else:
                with pytest.raises(LayoutError):
                    plan(described(card), wanted)


@pytest.mark.parametrize("model", MODELS)
@given(data=st.data())
def test_any_interrupted_or_blocked_plan_ends_in_the_layout(model, data):
    card = data.draw(split_cards(model))
    wanted = MigConfig(mig=True, slices=slice_counts(described(data.draw(split_cards(model)))))
    gpu = described(card)
    busy = some_of(data, uuids(gpu))
    first = plan(gpu, wanted, busy)
    assert first.blocked_by == first.to_destroy & busy
    assert slice_counts(after(gpu, first)) == wanted.slices
    assert set(uuids(gpu)) - set(uuids(after(gpu, first))) == first.to_destroy

    carry_out(card, first.steps[: data.draw(st.integers(0, len(first.steps)))])
    second = plan(described(card), wanted, busy)
    assert len(second.blocked_by) == len(first.blocked_by)
    carry_out(card, second.steps)
    assert busy <= set(uuids(described(card)))
    assert plan(described(card), wanted, busy).done == (not first.blocked_by)

    carry_out(card, plan(described(card), wanted).steps)
    assert slice_counts(described(card)) == wanted.slices
    assert all(each["computes"] for each in card["instances"])
    assert plan(described(card), wanted).done


def test_what_is_out_of_a_busy_slices_way_proceeds():
    card, _ = cut("h100-80gb", "1g.10gb@0", "1g.10gb@5")
    gpu, wanted = described(card), MigConfig(mig=True, slices={"3g.40gb": 2})
    held, free = uuids(gpu)
    planned = plan(gpu, wanted, {held})
    assert (planned.to_destroy, planned.blocked_by) == ({held, free}, {held})
    carry_out(card, planned.steps)
    assert places(described(card)) == {("1g.10gb", 0), ("3g.40gb", 4)}
    waiting = plan(described(card), wanted, {held})
    assert (waiting.steps, waiting.done) == ((), False)


def test_a_media_slice_waits_for_the_busy_one_that_has_the_engines():
    gpu = described(cut("a30", "1g.6gb+me@0")[0])
    planned = plan(gpu, MigConfig(mig=True, slices={"2g.12gb+me": 1}), set(uuids(gpu)))
    assert (planned.steps, planned.blocked_by) == ((), set(uuids(gpu)))


def test_split_slices_share_an_instance_and_the_busy_one_stays():
    gpu = described(cut("a100-40gb", *["1c.3g.20gb"] * 3)[0])
    first, second, third = uuids(gpu)
    assert plan(gpu, MigConfig(mig=True, slices={"1c.3g.20gb": 1}), {third}).to_destroy == {
        first,
        second,
    }
    more = plan(gpu, MigConfig(mig=True, slices={"1c.3g.20gb": 5}), {third})
    assert not more.to_destroy
    assert sorted(len(each.slices) for each in after(gpu, more).instances) == [2, 3]


def test_the_gpu_itself_goes_when_mig_is_turned_on():
    gpu, wanted = catalog.card("a30").gpu, MigConfig(mig=True, slices={"1g.6gb": 4})
    free, held = plan(gpu, wanted), plan(gpu, wanted, {gpu.uuid})
    assert (free.steps[0], free.to_destroy) == (steps.SetMode(True), {gpu.uuid})
    assert (held.steps, held.blocked_by) == ((), {gpu.uuid})
    assert after(gpu, held) == after(gpu, free)
    assert len(set(uuids(after(gpu, free)))) == 4


def test_mig_goes_off_only_after_the_last_slice():
    gpu = described(cut("a30", "1g.6gb", "1g.6gb")[0])
    assert plan(gpu, MigConfig(mig=False)).steps[-1] == steps.SetMode(False)
    assert steps.SetMode(False) not in plan(gpu, MigConfig(mig=False), {uuids(gpu)[0]}).steps
    whole = plan(gpu, MigConfig(mig=False), {gpu.uuid})
    assert (whole.steps, whole.blocked_by) == ((), set(uuids(gpu)))
    assert after(gpu, whole) == catalog.card("a30").gpu


@pytest.mark.parametrize("enabled", [False, True])
@pytest.mark.parametrize("wanted", [False, True])
def test_a_pending_mode_is_never_done(enabled, wanted):
    gpu = replace(catalog.card("a30").gpu, mig_enabled=enabled, mig_pending=True)
    assert plan(gpu, MigConfig(mig=wanted)).steps == (steps.SetMode(wanted),)


def test_a_card_without_mig_is_done_or_refused():
    gpu = catalog.card("t4").gpu
    assert plan(gpu, MigConfig(mig=False), {gpu.uuid}).done
    with pytest.raises(LayoutError, match="cannot do MIG"):
        plan(gpu, MigConfig(mig=True))
