import pytest

from gpuyard.runtime.suggestions import closest, did_you_mean

KNOWN = ["timeSlicing", "all-balanced", "all-1g.10gb", "all-1g.20gb"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("TIME_SLICING", ["timeSlicing"]), ("all-balnced", ["all-balanced"]), ("x" * 10**6, [])],
    ids=["case", "typo", "nothing-close"],
)
def test_the_closest_name_keeps_its_own_spelling(name, expected):
    assert closest(name, KNOWN) == expected


def test_names_that_differ_only_in_punctuation_are_all_offered_once():
    assert closest("gpu_1", ["gpu-1", "gpu1", "gpu-1"], limit=3) == ["gpu-1", "gpu1"]


def test_a_cutoff_of_zero_always_finds_a_name():
    assert closest("zzz", ["a"], cutoff=0) == ["a"]


def test_the_sentence_lists_the_best_match_first_or_is_empty():
    assert did_you_mean("all-1g.10g", KNOWN, limit=2) == "Did you mean all-1g.10gb or all-1g.20gb?"
    assert did_you_mean("zzz", KNOWN) == ""
