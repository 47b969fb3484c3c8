"""The parser and the reader of /dev/kmsg, on records and files that the tests make."""

import errno
import os
from contextlib import closing
from unittest.mock import patch

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from gpuyard.host.kernel_log import KernelLog, LoggedError, parse
from gpuyard.host.root import Root
from gpuyard.model.health import DriverEvent

GPU = "0000:3b:00.0"
XID = "NVRM: Xid (PCI:0000:3b:00"
SXID = "nvidia-nvswitch3: SXid (PCI:0000:05:00.0): "
LINK = "XC0 i0 Link 00 (0x00000003 0x80000000 0x00000000 0x00000000)"


def record(message, priority=4, sequence=7):
    return f"{priority},{sequence},2500000,-;{message}".encode()


@pytest.mark.parametrize(
    ("message", "event"),
    [
        (f"{XID}): 79, pid='<unknown>', name=<unknown>, GPU has fallen off", DriverEvent(GPU, 79)),
        (f"{XID} GPU-I:05): 94, pid=7194, Contained: CE", DriverEvent(GPU, 94, 5)),
        (f"{XID} GPU-I:00 GPU-CI:01): 109, pid=1, name=a, Ch 8", DriverEvent(GPU, 109, 0, 1)),
        ("NVRM: Xid (0000:3b:00): 13, Graphics Exception", DriverEvent(GPU, 13)),
        (f"{XID}): 145, RLW_CTRL Nonfatal {LINK}", DriverEvent(GPU, 145, fatal=False)),
        (f"{XID}): 149, NETIR_LINK_EVT  Fatal   {LINK}", DriverEvent(GPU, 149, fatal=True)),
        (
            f"{XID}): 145, pid=1, name= Fatal , R Nonfatal {LINK}",
            DriverEvent(GPU, 145, fatal=False),
        ),
        (
            f"{SXID}12028, Non-fatal, Link 32 egress",
            DriverEvent("0000:05:00.0", 12028, fatal=False),
        ),
        (f"{SXID}20034, Fatal, Link 30 LTSSM", DriverEvent("0000:05:00.0", 20034, fatal=True)),
        (f"{SXID}20034, Severity 1 Engine instance 62", None),
        ("NVRM: GPU at PCI:0000:3b:00: GPU-1", None),
        (f"audit: comm={XID}): 79, by a process with that name", None),
    ],
)
def test_the_drivers_lines_are_understood(message, event):
    found = parse(record(message))
    assert found == (event and LoggedError(7, 2.5, event, is_sxid="SXid" in message))


def test_further_fields_in_a_records_header_are_skipped():
    assert parse(f"4,9,1,-,caller=T312;{XID}): 48, x".encode()).sequence == 9


one_line = st.text(st.characters(min_codepoint=32, max_codepoint=126))


@seed(0)
@given(st.integers(0, 2047), st.integers(0, 2**64 - 1), st.integers(1, 999), one_line)
def test_only_the_kernels_own_records_count_whatever_follows_the_code(priority, number, code, text):
    found = parse(record(f"{XID}): {code}, {text}", priority, number))
    if priority < 8:
        assert (found.sequence, found.event.address, found.event.xid) == (number, GPU, code)
    else:
        assert found is None


@seed(0)
@given(one_line, st.sampled_from([b"", b" "]))
def test_a_record_that_is_quoted_in_another_does_not_count(text, indent):
    inner = record(f"{XID}): 79, x").decode()
    assert parse(indent + record(f"x{text}{inner}")) is None
    assert parse(indent + record(f"{text}\\x0a{inner}", priority=12)) is None


@seed(0)
@given(st.integers(0, 70), st.integers(0, 70), st.binary())
def test_a_damaged_record_never_raises(start, length, junk):
    line = record(f"{XID} GPU-I:05): 145, R Fatal {LINK}")
    found = parse(line[:start] + junk + line[start + length :])
    assert found is None or found.event.xid >= 0


@pytest.fixture
def kmsg(tmp_path):
    (tmp_path / "dev").mkdir()
    return tmp_path / "dev/kmsg"


def test_each_error_is_read_once_however_the_reads_are_cut(kmsg, tmp_path):
    lines = [record(f"{XID}): 13, {'x' * n}", sequence=n) + b"\n DEVICE=x\n" for n in range(300)]
    kmsg.write_bytes(b"".join(lines))
    with closing(KernelLog(Root(tmp_path))) as log:
        assert [each.sequence for each in log.read()] == list(range(300))
        assert list(log.read()) == []


def test_reading_goes_on_after_an_overrun(kmsg, tmp_path):
    kmsg.touch()
    answers = [
        OSError(errno.EPIPE, "overwritten"),
        record(f"{XID}): 48, x") + b"\n",
        OSError(errno.EAGAIN, "nothing new"),
    ]
    with closing(KernelLog(Root(tmp_path))) as log, patch.object(os, "read", side_effect=answers):
        assert ([each.event.xid for each in log.read()], log.overruns) == ([48], 1)


def test_a_link_in_the_logs_place_is_not_followed(kmsg, tmp_path):
    (tmp_path / "dev/console").touch()
    kmsg.symlink_to("console")
    with pytest.raises(OSError, match="symbolic links"):
        KernelLog(Root(tmp_path))
