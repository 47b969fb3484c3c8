"""Whatever the input, a parser gives a result or a GpuyardError."""

import contextlib
import json
from functools import cache

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuyard import sdk
from gpuyard.agent import checkpoint
from gpuyard.api.pool import seconds
from gpuyard.cli.commands import top
from gpuyard.diagnose import usage
from gpuyard.errors import GpuyardError
from gpuyard.host.root import Root
from gpuyard.model.quantity import amount
from gpuyard.sandbox.cluster import archives
from gpuyard.sandbox.cluster.spec import parse_node
from tests.unit.agent.test_checkpoint import VERSION_1
from tests.unit.config.inputs.formats import ALL, YAML
from tests.unit.sandbox.test_cluster import DOCKER

HUGE = "9" * 5000
ODD = ["", " ", "-", "0", "-1", "1e999", "nan", "+Inf", "٣", "²", "\0", "\n", "é", HUGE]
JUNK = st.sampled_from(
    [None, True, -1, 2**63, 10**30, 0.5, *ODD, "all", "200%", [], [[]], [None], {}, {"": {}}]
)


def text_of(*pieces):
    return st.lists(st.sampled_from([*pieces, *pieces, *ODD]), max_size=8).map("".join)


def damaged(content, within=None):
    """With a few stretches of its first `within` bytes replaced."""

    def edit(edits):
        result = bytearray(content)
        for at, length, new in edits:
            result[at : at + length] = new
        return bytes(result)

    new = st.binary(max_size=2) | st.sampled_from([each.encode() for each in ODD])
    places = st.sampled_from(range(within or len(content)))
    return st.lists(st.tuples(places, st.integers(0, 4), new), min_size=1, max_size=3).map(edit)


def paths(value):
    children = enumerate(value) if isinstance(value, list) else ()
    for key, child in value.items() if isinstance(value, dict) else children:
        yield (key,)
        yield from ((key, *rest) for rest in paths(child))


@cache
def with_junk(text):
    """As JSON, with any one value replaced."""
    clean = json.dumps(yaml.safe_load(text))

    def replaced(path, junk):
        parent = whole = json.loads(clean)
        for step in path[:-1]:
            parent = parent[step]
        parent[path[-1]] = junk
        return json.dumps(whole).encode()

    return st.builds(replaced, st.sampled_from(list(paths(json.loads(clean)))), JUNK)


@pytest.mark.parametrize("name", ALL)
@settings(max_examples=30)
@given(data=st.data())
def test_a_damaged_file(read, name, data):
    clean = ALL[name][0]
    junk = with_junk(clean) if name in YAML else st.nothing()
    try:
        read(name, data.draw(junk | damaged(clean.encode())))
    except GpuyardError as error:
        assert "input" in error.message  # noqa: PT017


@given(text_of("1g.10gb", "3g.40gb", "1c.", "+me", "=", "=1", "=2", ",", "all-", "balanced"))
def test_a_layout(text):
    with contextlib.suppress(GpuyardError):
        (card,) = sdk.plan("h100-80gb:1", text)
        assert sum(each.size for each in card.after.instances) <= 8


@given(text_of("gpu-1", "=", "t4", "host", ":", ":1", "+", ","))
def test_a_node_and_its_gpus(text):
    with contextlib.suppress(GpuyardError):
        assert parse_node(text).name in text


@given(text_of("1", "25", ".", "e", "E", "+", "m", "Ki", "Ei"))
def test_a_quantity(text):
    with contextlib.suppress(GpuyardError):
        assert abs(amount("cpu", text)) < 2**63


def test_a_quantity_with_more_digits_than_python_converts():
    assert amount("memory", HUGE) == amount("memory", f"1e{HUGE}") == 2**63 - 1


@given(text_of("1", "30", "1h", "5m", "s", "d", "."))
def test_a_duration(text):
    with contextlib.suppress(GpuyardError):
        assert seconds(text) >= 0
        assert set(text) <= set("0123456789hms")


@given(*[st.integers(0, 99_999)] * 3)
def test_a_duration_is_the_sum_of_its_parts(hours, minutes, rest):
    assert seconds(f"{hours}h{minutes}m{rest}s") == 3600 * hours + 60 * minutes + rest


NUMBERS = st.sampled_from(["0", "1", "50", "1e308", "-1e308"]) | st.sampled_from(ODD)
LINES = st.builds(
    '{}{{gpu="{}",UUID="GPU-0"{}}} {}\n'.format,
    st.sampled_from([*usage._DEVICE_METRICS, *usage._POD_METRICS]),
    st.just("0") | NUMBERS,
    st.just("") | text_of(',GPU_I_ID="1"', ',GPU_I_PROFILE="1g"', ',holder="a/b"', *',"=\\{}'),
    NUMBERS,
)


@given(st.lists(LINES, max_size=3).map("".join))
def test_a_page_of_metrics(page):
    with contextlib.suppress(GpuyardError):
        lines = top.draw([usage.NodeUse("node", usage.parse(page))])
        assert all(line.plain.isprintable() for line in lines)


def test_a_reading_that_is_no_number_spoils_no_other():
    labels = '{gpu="0",UUID="GPU-0"}'
    page = f"DCGM_FI_DEV_GPU_TEMP{labels} 40\nDCGM_FI_DEV_POWER_USAGE{labels} +Inf\n"
    (device,) = usage.parse(page)
    assert (device.celsius, device.watts) == (40, None)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@given(damaged(DOCKER, within=2048))
def test_an_image_tar(scratch, content):
    (scratch / "in.tar").write_bytes(content)
    with contextlib.suppress(GpuyardError):
        assert archives.stage(scratch / "in.tar", scratch / "out.tar")


@given(with_junk(VERSION_1) | damaged(VERSION_1.encode()))
def test_no_state_file_stops_the_agent(scratch, content):
    root = Root(scratch)
    for path, data in ((checkpoint.PATH, content), ("/proc/sys/kernel/random/boot_id", b"next")):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(data)
    assert checkpoint.load(root, set()).validations == {}
