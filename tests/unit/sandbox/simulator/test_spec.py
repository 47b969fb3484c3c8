import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuyard.errors import UsageError
from gpuyard.sandbox.simulator import models
from gpuyard.sandbox.simulator.spec import MAX_CARDS, Gpus, parse_gpus


@given(
    st.lists(st.tuples(st.sampled_from(models.NAMES), st.integers(1, 4)), min_size=1, max_size=4)
)
def test_cards_come_in_the_order_given(parts):
    text = "+".join(f"{name}:{count}" for name, count in parts)
    assert parse_gpus(text) == Gpus(tuple(name for name, count in parts for _ in range(count)))


@given(st.text() | st.lists(st.sampled_from(["t4", "host", ":", "+", "1", "9", " "])).map("".join))
def test_any_text_is_understood_or_refused(text):
    try:
        outcome = parse_gpus(text)
    except UsageError as error:
        outcome = error
    assert outcome.next_step if isinstance(outcome, UsageError) else len(outcome.cards) <= MAX_CARDS


def test_host_and_none_have_no_simulated_cards():
    assert parse_gpus("host") == Gpus(host=True)
    assert parse_gpus("none") == Gpus()


def test_case_and_spaces_do_not_matter():
    assert parse_gpus(" T4:1 + l4 : 1") == Gpus(("t4", "l4"))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "model is missing"),
        ("t4:1+", "model is missing"),
        ("a100:1", "Did you mean a100-40gb or a100-80gb"),
        ("h200-140gb:1", "Did you mean h200-141gb"),
        ("t4", "write t4:1"),
        ("t4:0", "from 1 to 16"),
        ("t4:²", "from 1 to 16"),
        ("t4:99999999999999", "from 1 to 16"),
        ("t4:9+l4:8", "at most 16 GPUs, not 17"),
        ("host+t4:1", "no other GPUs"),
        ("t4:1+" * 1000, "longer than"),
    ],
)
def test_an_error_is_explained(text, said):
    with pytest.raises(UsageError, match=said):
        parse_gpus(text)
