import errno
import json
from pathlib import Path

import pytest

from gpuyard.agent import checkpoint
from gpuyard.host.root import Root

# Written by the code of commit 679b231, with every section filled. Never edit this file.
RELEASED = Path(__file__).with_name("state_679b231.json").read_text()
# A short file in the same format.
VERSION_1 = """{"version": 1, "boot_id": "first",
 "cards": {"0000:1a:00.0": {
   "pci": {"address": "0000:1a:00.0", "vendor": 4318, "device": 7864, "device_class": 770},
   "gpu": {"uuid": "GPU-1", "index": 0, "minor": 0, "name": "Tesla T4",
           "memory_bytes": 16106127360, "compute_capability": [7, 5]},
   "problem": {"reason": "GpuLost", "message": "", "passing": false}}},
 "proofs": {"GPU-1": {"driver_version": "580.178.04", "outcome": "Passed"}},
 "policy": {"name": "p", "generation": 3, "spec": {"exclude": [1]}, "mistake": ""},
 "layout": "all-balanced",
 "records": {"GPU-1": {"strikes": [1.5], "verdict":
   {"reason": "Xid79", "message": "", "recovery": "reset", "since": 1.5, "epoch": "first 580"}}},
 "spec": {"releaseDriver": true}}"""


def load(tmp_path, text, boot, present=("0000:1a:00.0",)):
    root = Root(tmp_path)
    for path, content in ((checkpoint.PATH, text), ("/proc/sys/kernel/random/boot_id", boot)):
        (root / path).parent.mkdir(parents=True)
        (root / path).write_text(content)
    return checkpoint.load(root, set(present))


def assert_contains(found, expected, path=()):
    """Fails unless `found` is `expected`, but for keys that were added to objects."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in found, (*path, key)
            assert_contains(found[key], value, (*path, key))
    elif isinstance(expected, list):
        for index, (each, value) in enumerate(zip(found, expected, strict=True)):
            assert_contains(each, value, (*path, index))
    else:
        assert found == expected, path


def test_the_released_file_opens_whole_and_is_written_back_with_the_same_keys(tmp_path):
    released, root = json.loads(RELEASED), Root(tmp_path)
    assert all(released.values()), "every section is filled"
    found = load(tmp_path, RELEASED, "first")
    assert not found.records_lost
    checkpoint.CheckpointFile(root, lambda: None).save(found)
    assert_contains(json.loads((root / checkpoint.PATH).read_text()), released)


def test_keys_that_a_file_leaves_out_get_their_defaults(tmp_path):
    found = load(tmp_path, VERSION_1, "first")
    assert found.cards["0000:1a:00.0"].gpu.name == "Tesla T4"
    assert found.validations["GPU-1"].outcome == "Passed"
    assert (found.policy.spec.exclude, found.layout) == ((1,), "all-balanced")
    assert found.spec.release_driver


def test_a_reboot_keeps_identities_and_faults_and_drops_validation_results(tmp_path):
    found = load(tmp_path, VERSION_1, "second")
    card = found.cards["0000:1a:00.0"]
    assert (card.gpu.uuid, card.problem, found.validations) == ("GPU-1", None, {})
    assert found.fault_histories["GPU-1"].active_fault.reason == "Xid79"


@pytest.mark.parametrize(("reason", "kept"), [("GpuLost", 1), ("DriverMissing", 0)])
def test_a_card_that_is_gone_after_a_boot_is_kept_only_if_it_had_failed(tmp_path, reason, kept):
    assert len(load(tmp_path, VERSION_1.replace("GpuLost", reason), "second", ()).cards) == kept


@pytest.mark.parametrize("text", ["", VERSION_1[:200], "[]", '{"cards": 3}', "[" * 100_000])
def test_a_damaged_file_is_set_aside_and_its_records_count_as_lost(tmp_path, text, caplog):
    assert load(tmp_path, text, "first") == checkpoint.Checkpoint(
        boot_id="first", records_lost=True
    )
    assert checkpoint.PATH in caplog.text


def test_a_full_disk_keeps_the_old_file_but_not_its_validation_results(tmp_path, monkeypatch):
    found, root = load(tmp_path, VERSION_1, "first"), Root(tmp_path)

    def no_room(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(checkpoint, "write_atomically", no_room)
    file = checkpoint.CheckpointFile(root, lambda: None)
    file.save(found)
    assert "No space left" in file.error
    assert (root / checkpoint.PATH).read_text() == VERSION_1
    again = checkpoint.load(root, set())
    assert (again.validations, again.records_lost, again.fault_histories) == (
        {},
        True,
        found.fault_histories,
    )
