from hypothesis import given
from hypothesis import strategies as st

from gpuyard.controller.state.index import Index


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from(["", "x", "y"]))))
def test_an_index_answers_as_a_scan_would(moves):
    index, plain = Index(), {}
    for key, group in moves:
        assert index.put(key, group) == {plain.get(key, ""), group} - {""}
        plain[key] = group
        for each in "xy":
            assert index.members(each) == sorted(key for key in plain if plain[key] == each)
