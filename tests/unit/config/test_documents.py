import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuyard.config import files
from gpuyard.config.document import Document
from gpuyard.errors import GpuyardError

PLAIN = "# a comment\nmig:\n  layouts:\n    - é\n    - {count: 2}\n"


def parse(text):
    return files.embedded(Document("text", 1, text, block_line=1))


@pytest.mark.parametrize(
    "data",
    [
        PLAIN.encode(),
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        b"\xfe\xff" + PLAIN.encode("utf-16-be"),
        PLAIN.replace("\n", "\r\n").encode(),
        f"{PLAIN}---\n# nothing\n---\n".encode(),
    ],
)
def test_files_read_alike_however_they_were_saved(read, data):
    (document,) = read(a=data)
    assert document.value == {"mig": {"layouts": ["é", {"count": 2}]}}
    assert document.at("mig", "layouts").line == 3
    assert document.at("mig", "layouts", 1, "count").line == 5
    assert document.at("mig", "absent", "deeper").line == 2


def test_lists_are_taken_apart(read):
    found = read(
        a="kind: List\nitems:\n- kind: A\n- kind: BList\n  items: [{kind: B}]\n---\nkind: C"
    )
    assert [(each.value["kind"], each.line) for each in found] == [("A", 3), ("B", 5), ("C", 7)]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("off", False),
        ("y", True),
        ("'no'", "no"),
        ("!!str 1", "1"),
        ("580.10", 580.1),
        ("580.178.04", "580.178.04"),
        ("0x233010DE", 0x233010DE),
        ("010", 8),
        ("1e3", 1000.0),
        ("1:30", "1:30"),
        ("2026-01-01", "2026-01-01"),
        ("9" * 5000, "9" * 5000),
    ],
)
def test_scalars_are_read_as_kubectl_would(text, value):
    node = parse(f"key: {text}").at("key")
    assert (node.value, type(node.value)) == (value, type(value))
    assert node.raw in text


def test_keys_stay_text_and_written_keys_win_over_merged_ones():
    value = parse("no: &base {a: 1, b: 1}\n1.10: {b: 2, <<: *base}").value
    assert value == {"no": {"a": 1, "b": 1}, "1.10": {"a": 1, "b": 2}}


def test_a_config_maps_file_has_the_lines_of_the_outer_one(read):
    (outer,) = read(a='data:\n  block: |\n    a: 1\n\n    b: 2\n  quoted: "a: 1\\nb: 2"')
    assert files.embedded(outer.at("data", "block")).at("b").line == 5
    assert files.embedded(outer.at("data", "quoted")).at("b").line == 6


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
CHAIN = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99))
REFUSED = {
    "a.yaml:3: the key 'a' is already on line 1": b"a: 1\nb: 2\n'a': 3",
    "a.yaml:2: this is not YAML": b"a:\n\tb: 1",
    "a.yaml:2: .*plain spaces": "a:\xa01\nb: 2".encode(),
    "a.yaml:1: this is not YAML": b"```yaml\na: 1\n```",
    "a.yaml:1: .*Unicode": b'{"a": "\\ud83d\\ude00"}',
    "a.yaml:2: this is not UTF-8": b"a: 1\nb: \xe9",
    "a.yaml:2: .*control character": b"a: 1\nb: \x00",
    "Helm template": b"a: {{ .Values.a }}",
    "refers to no anchor": b"a: &loop [*loop]",
    "tag .* is not supported": b"a: !!set {}",
    "takes mappings": b"<<: 1",
    "is empty": b"# nothing\n",
    "a.yaml:1: this is nested over 50 deep": b"[" * 60 + b"]" * 60,
    "a.yaml:1: .*nest": b"[" * 100_000,
    "a.yaml:51: this is nested over 50 deep": CHAIN.encode(),
    "over 100,000 values": BOMB.encode(),
    "larger than 4 MiB": b"#" * (files.MAX_BYTES + 1),
}


@pytest.mark.parametrize("expected", REFUSED)
def test_bad_files_are_refused_with_the_place(read, expected):
    with pytest.raises(GpuyardError, match=expected):
        read(a=REFUSED[expected])


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(GpuyardError, match="Is a directory"):
        files.read(tmp_path)


# YAML takes the controls beyond ASCII, and Unicode's own line breaks, only as escapes.
TEXT = st.text(st.characters(max_codepoint=0x7E) | st.characters(categories=["L", "N", "P", "S"]))


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers(-(2**63), 2**63) | TEXT,
        lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner),
        max_leaves=10,
    ),
    st.sampled_from([None, 2, "\t"]),
)
def test_json_reads_as_it_was_written(value, indent):
    assert parse(json.dumps({"key": value}, indent=indent, ensure_ascii=False)).value == {
        "key": value
    }


@given(st.lists(st.sampled_from([*"[]{},?|>'\"!%#\n", ": ", "- ", "&a ", "*a", "<<", "a", "1"])))
def test_any_text_gives_a_value_or_a_clear_error(pieces):
    with contextlib.suppress(GpuyardError):
        assert parse("".join(pieces)).line >= 1
