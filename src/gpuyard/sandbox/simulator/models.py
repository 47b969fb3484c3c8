"""The models of card, read from the files in data/."""

from __future__ import annotations

import json
import os
from functools import cache

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .schema import Model

NAMES = (
    "t4",
    "gtx-1080-ti",
    "l4",
    "a30",
    "a100-40gb",
    "a100-80gb",
    "h100-80gb",
    "h200-141gb",
    "b200",
)
AMPERE, HOPPER = 80, 90  # compute capabilities


def _read(name: str) -> Any:
    with open(os.path.join(os.path.dirname(__file__), "data", f"{name}.json"), "rb") as file:
        return json.load(file)


@cache
def common_answers() -> dict[str, Any]:
    """Every NVML call that is answered from a table, with the answer of a model that is silent."""
    return dict(_read("common"))


@cache
def load(name: str) -> Model:
    model: Model = _read(name)
    model["answers"] = common_answers() | model["answers"]
    return model


def has_ecc(name: str) -> bool:
    return load(name)["answers"]["nvmlDeviceGetEccMode"] is not None
