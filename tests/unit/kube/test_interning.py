import msgspec
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import fleet
from gpuyard.kube import interning
from gpuyard.kube.interning import Interner
from gpuyard.kube.objects import Container, GpuNode, Node, Pod, SchedulingGate

_WORDS = st.text("ab", max_size=1)
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 1) | _WORDS,
    lambda inner: st.lists(inner, max_size=3).map(tuple) | st.dictionaries(_WORDS, inner),
)


@given(st.lists(_VALUES))
def test_a_value_comes_back_exactly_as_it_was(values):
    assert repr(list(map(Interner(), values))) == repr(values)


def test_objects_of_two_types_that_encode_alike_stay_apart():
    values = [(Container("a"),), (SchedulingGate("a"),), ({"name": "a"},)]
    assert list(map(Interner(), values)) == values


def test_objects_that_are_alike_share_their_parts():
    shared = Interner()
    for into, make, part in (
        (Pod, lambda n: fleet.pod(n, 4), lambda it: it.spec.containers),
        (Node, fleet.node, lambda it: it.metadata.labels["topology.kubernetes.io/region"]),
        (GpuNode, fleet.gpu_node, lambda it: it.status.profiles),
    ):
        plain = [msgspec.json.decode(msgspec.json.encode(make(n)), type=into) for n in (2, 6)]
        first, second = map(shared, plain)
        assert [first, second] == plain
        assert part(plain[0]) is not part(plain[1])
        assert part(first) is part(second)


def test_what_is_no_longer_seen_is_forgotten_and_the_rest_is_not(monkeypatch):
    monkeypatch.setattr(interning, "_REMEMBERED", 8)
    shared = Interner()
    common, rare = shared({"common": 1}), shared({"rare": 1})
    for n in range(30):
        shared(str(n))
        assert shared({"common": 1}) is common
    assert shared({"rare": 1}) is not rare


def test_a_pod_keeps_only_the_annotations_that_are_read():
    kept = {"karpenter.sh/do-not-disrupt": "true", "gpuyard.io/build": "{}"}
    made = fleet.pod(0, 8)
    made["metadata"]["annotations"] |= kept
    assert msgspec.convert(made, Pod).metadata.annotations == kept
