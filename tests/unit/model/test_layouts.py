import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from gpuyard.api.mig import MigConfig
from gpuyard.api.policy import LayoutEntry
from gpuyard.config.document import Document
from gpuyard.config.files import embedded
from gpuyard.model import catalog
from gpuyard.model.hardware import Card
from gpuyard.model.layouts import LayoutError, built_ins, entries_of, resolve
from gpuyard.nvidia import mig_parted
from gpuyard.planner.mig.changes import after, plan

OFF = MigConfig(mig=False)


def node(*models):
    return [catalog.card(model, index) for index, model in enumerate(models)]


def on(slices):
    return MigConfig(mig=True, slices=slices)


def entry(devices, slices=None, device_filter=()):
    return LayoutEntry(
        devices=devices,
        mig_enabled=slices is not None,
        mig_devices=slices,
        device_filter=device_filter,
    )


def resolved(layout, cards):
    """For a built-in name or some entries, what is wanted of each card, or None."""
    name, layouts = (layout, {}) if isinstance(layout, str) else ("mine", {"mine": layout})
    found = resolve(name, layouts, cards)
    return [found.get(card.pci.address) for card in cards]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("all-disabled", [OFF, OFF, OFF]),
        ("all-enabled", [on({})] * 3),
        ("all-1g.10gb", [None, on({"1g.10gb": 4}), on({"1g.10gb": 7})]),
        ("all-1g.6gb.me", [on({"1g.6gb+me": 1}), None, None]),
        (
            "all-balanced",
            [
                on({"1g.6gb": 2, "2g.12gb": 1}),
                on({"1g.5gb": 2, "2g.10gb": 1, "3g.20gb": 1}),
                on({"1g.10gb": 2, "2g.20gb": 1, "3g.40gb": 1}),
            ],
        ),
    ],
)
def test_built_in_layouts_follow_from_each_card(name, expected):
    cards = node("a30", "a100-40gb", "h100-80gb", "t4", "a30")
    cards[4] = Card(cards[4].pci)
    assert resolved(name, cards) == [*expected, None, None]


def test_built_in_layouts_agree_with_the_operators_own_list(shared):
    path = shared / "data/gpu-operator/assets/state-mig-manager/0400_configmap.yaml"
    text = yaml.safe_load(path.read_text())["data"]["config.yaml"]
    theirs = mig_parted.layouts(embedded(Document("", 1, text)))
    compared = 0
    for cards in map(node, catalog.MODELS):
        for name, wanted in built_ins(cards[0].gpu).items():
            if name in theirs and (listed := resolve(name, theirs, cards)):
                assert list(listed.values()) == [wanted], name
                compared += 1
    assert compared > 40


def test_the_last_entry_that_matches_a_card_wins():
    cards = node("a100-40gb", "h100-80gb", "h100-80gb", "t4")
    layout = [
        entry("all"),
        entry("all", {"1g.10gb": 1}, ("0x233110DE", "0x233010de")),
        entry((2, 9), {"3c.3g.40gb": 1, "3g.40gb": 1, "7g.80gb": 0}, "0x233010DE:0x16C110DE"),
        entry("all", {}, "0x233010DE:0x000110DE"),
    ]
    assert resolved(layout, cards) == [OFF, on({"1g.10gb": 1}), on({"3g.40gb": 2}), None]
    assert resolved(layout[2:], cards) == [None, None, on({"3g.40gb": 2}), None]


def test_a_named_layout_hides_a_built_in_one():
    [card] = node("a30")
    assert resolve("all-enabled", {"all-enabled": [entry("all")]}, [card]) == {
        card.pci.address: OFF
    }


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("all-balnced", "no layout 'all-balnced'. The nearest: all-balanced"),
        ("all-1g.5gb", "No GPU here can have the layout 'all-1g.5gb'. The nearest: all-1g.20gb"),
        ("???", "Choose from all-disabled, all-enabled, all-balanced"),
        ([entry((1,), {})], "GPU 1 (Tesla T4) cannot do MIG"),
        ([entry("all", {"7g.79gb": 1})], "no MIG profile '7g.79gb'. The nearest is 7g.80gb"),
        ([entry("all", {"3g.20gb": 1})], "no MIG profile '3g.20gb'. The nearest is 3g.40gb"),
        ([entry("all", {"7g.40gb": 1})], "no MIG profile '7g.40gb'. The nearest is 7g.80gb"),
        ([entry("all", {"3c.4g.40gb": 1})], "It gives 1c.4g.40gb, 2c.4g.40gb, 4g.40gb"),
        ([entry("all", {"1g.10gb+me": 2})], "at most 1 of 1g.10gb+me"),
        ([entry("all", {"4g.40gb": 1, "2g.20gb": 2})], "8 compute slices, and it has 7"),
        ([entry("all", {"3g.40gb": 2, "1g.10gb": 1})], "3g.40gb=2 or 1g.10gb=1,3g.40gb=1"),
        ([entry("all", {}, "H100")], "device-filter that is no PCI ID: H100"),
        ([replace(entry("all", {"1g.10gb": 1}), mig_enabled=False)], "MIG off, and slices too"),
    ],
)
def test_a_refusal_gives_the_reason_and_the_nearest_choices(layout, message):
    with pytest.raises(LayoutError, match=re.escape(message)):
        resolved(layout, node("h100-80gb", "t4"))


def test_before_the_driver_is_up_only_a_names_form_is_judged():
    cards = [Card(card.pci) for card in node("a30")]
    assert resolve("all-1g.6gb", {}, cards) == {}
    with pytest.raises(LayoutError, match="no layout"):
        resolve("mine", {}, cards)


NAMES = [profile.name for profile in catalog.card("a100-40gb").gpu.profiles]
NAMES += [f"{part}c.{name}" for part in (1, 2) for name in ("3g.20gb", "4g.20gb", "7g.40gb")]


@given(st.dictionaries(st.sampled_from(NAMES), st.integers(0, 3) | st.just(64), max_size=5))
def test_the_nearest_choices_are_valid_and_within_what_was_asked(counts):
    cards = node("a100-40gb")
    try:
        found = resolved([entry("all", counts)], cards)
    except LayoutError as error:
        choices = error.next_step.partition(": ")[2].rstrip(".").split(" or ")
    else:
        assert found == [on({name: count for name, count in counts.items() if count})]
        return
    for choice in choices:
        fewer = {name: int(count) for name, count in re.findall(r"([^,=]+)=(\d+)", choice)}
        assert resolved([entry("all", fewer)], cards) == [on(fewer)]
        assert fewer
        assert all(count <= counts[name] for name, count in fewer.items())


@given(st.text(), st.text())
def test_any_text_is_refused_with_a_layout_error(name, device_filter):
    with pytest.raises(LayoutError):
        resolved([entry((0,), {name + "?": 1}, device_filter), entry((1,), {})], node("a30", "t4"))


@given(st.data())
def test_exported_entries_give_back_each_cards_own_layout(data):
    cards, expected = [], []
    for card in node(*data.draw(st.lists(st.sampled_from(["t4", "a30", "b200"]), max_size=5))):
        wanted = data.draw(st.sampled_from(list(built_ins(card.gpu).values())[:4] or [None]))
        cards.append(Card(card.pci, after(card.gpu, plan(card.gpu, wanted or OFF))))
        expected.append(wanted)
    assert resolved(entries_of(cards), cards) == expected
