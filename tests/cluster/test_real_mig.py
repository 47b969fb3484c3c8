"""The profiles of this machine's real GPUs, against nvidia-smi's. It only reads."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from gpuyard.host.driver import find_driver
from tests.unit.mig.smi import from_gpuyard, from_smi

pytestmark = pytest.mark.skipif(not Path("/dev/nvidiactl").exists(), reason="needs a real GPU")


def run(*command):
    return subprocess.run(
        command, stdout=subprocess.PIPE, text=True, check=True, timeout=120
    ).stdout


def mig(*arguments):
    return run(sys.executable, "-c", "from gpuyard.cli.main import main; main()", "mig", *arguments)


def test_plan_and_export_list_the_profiles_and_placements_that_nvidia_smi_does():
    smi = find_driver(Path("/")).others["/usr/bin/nvidia-smi"]
    modes = run(smi, "--query-gpu=mig.mode.current", "--format=csv,noheader").split()
    if not {"Enabled", "Disabled"} & set(modes):
        pytest.skip("no GPU here can do MIG")
    listing = run(smi, "mig", "-lgip") + run(smi, "mig", "-lgipp")
    planned, exported = mig("plan"), mig("export")
    print(listing, planned, exported, sep="\n")

    everywhere = {}
    for gpu in json.loads(mig("plan", "-o", "json"))["gpus"]:
        theirs = from_smi(listing, gpu["index"])
        ours = {
            each["name"]: f"{{{','.join(map(str, each['starts']))}}}:{each['size']}"
            for each in gpu["profiles"]
        }
        assert ours == theirs
        assert gpu["before"]["mig"] == (modes[gpu["index"]] == "Enabled")
        everywhere |= theirs
    assert everywhere
    assert from_gpuyard(planned) == from_gpuyard(exported) == everywhere
    entries = yaml.safe_load(exported)["mig-configs"]["current"]
    assert any(entry["mig-enabled"] for entry in entries) == ("Enabled" in modes)
