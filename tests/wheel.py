"""Builds gpuyard's wheel from this checkout, with no network."""

from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

REPOSITORY = Path(__file__).parents[1]


def build(directory):
    (wheel,) = WheelBuilder(str(REPOSITORY)).build(directory=str(directory), versions=["standard"])
    return Path(wheel)
