"""Loads the simulated GPU models, from gpuyard's catalog and the files in data/."""

from __future__ import annotations

import json
import os
from functools import cache

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .schema import Model, State

AMPERE, HOPPER = 80, 90  # compute capabilities


def _read(path: str) -> Any:
    with open(os.path.join(os.path.dirname(__file__), path), "rb") as file:
        return json.load(file)


# Read as a file, because importing `gpuyard.model.catalog` would slow every client's start.
_CATALOG = _read("../../model/catalog.json")
NAMES = tuple(_CATALOG)

_FIRST_DRIVER_WITH_ACTIONS = 570


@cache
def common_answers() -> dict[str, Any]:
    """Returns the default answer of each NVML call that is answered from a table."""
    return dict(_read("data/common.json"))


@cache
def load(name: str) -> Model:
    card = _CATALOG[name]
    model: Model = card | _read(f"data/{name}.json")
    identity = {
        "nvmlDeviceGetName": card["name"],
        "nvmlDeviceGetCudaComputeCapability": card["capability"],
    }
    model["answers"] = common_answers() | identity | model["answers"]
    return model


def has_ecc(name: str) -> bool:
    return load(name)["answers"]["nvmlDeviceGetEccMode"] is not None


def has_recovery_actions(state: State) -> bool:
    """Returns whether the loaded driver is new enough to say what a card needs."""
    module = state["module"]
    return bool(module and int(module["version"].split(".")[0]) >= _FIRST_DRIVER_WITH_ACTIONS)
