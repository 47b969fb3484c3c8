"""From starting `gpuyard --help` until it has ended."""

import subprocess
import sys
import time
from pathlib import Path

from benchmarks import report

ROUNDS = 20


def _milliseconds(*command):
    began = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return 1000 * (time.perf_counter() - began)


def measure():
    gpuyard = Path(sys.executable).with_name("gpuyard")
    _milliseconds(gpuyard, "--help")  # It may have bytecode to write.
    samples = [_milliseconds(gpuyard, "--help") for _ in range(ROUNDS)]
    yield report.median("gpuyard --help", samples, "ms", 150)


if __name__ == "__main__":
    report.show(measure())
