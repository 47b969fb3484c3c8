"""Profiles and placements as `{name: "{0,4}:4"}`, from nvidia-smi and from gpuyard."""

import re


def from_smi(text, gpu=0):
    """Reads the output of `nvidia-smi mig -lgip` and of `-lgipp`, joined."""
    names = re.findall(rf"^\|\s+{gpu}\s+MIG (\S+)\s+(\d+) ", text, re.MULTILINE)
    places = dict(re.findall(rf"GPU\s+{gpu} Profile ID\s+(\d+) Placements?\s*: (\S+)", text))
    return {name: places[number] for name, number in names}


def from_gpuyard(text):
    """Reads the table of `mig plan`, or the comments of `mig export`."""
    return dict(re.findall(r"^(?:# +)?(\d+g\.\S+) .*?(\{\S+)", text, re.MULTILINE))
