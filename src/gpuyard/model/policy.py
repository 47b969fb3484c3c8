"""Which policy a node gets, and what can be wrong with one on any node."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

from gpuyard.api import names
from gpuyard.api.policy import (
    BUDGET,
    DRIVER_VERSION,
    GPU_UUID,
    NEW_NAME,
    OUTPUT_LABEL,
    RESOURCE,
    PolicySpec,
    Sharing,
)

_PRODUCT = "nvidia.com/gpu.product"


class FieldError(msgspec.Struct, frozen=True):
    """`path` is the keys and list positions that lead to it from `spec`."""

    path: tuple[str | int, ...]
    message: str

    def __str__(self) -> str:
        steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in self.path)
        return f"spec{''.join(steps)}: {self.message}"


class Policy(msgspec.Struct, frozen=True):
    """One with a `mistake` can still win nodes, which then stay on their last good policy."""

    name: str = ""
    generation: int = 0
    spec: PolicySpec = PolicySpec()
    mistake: str = ""


class PolicyMatch(msgspec.Struct, frozen=True):
    """`tied` names the others of the same priority. With no match, `policy` has no name."""

    policy: Policy = Policy()
    tied: tuple[str, ...] = ()


def read_policy(name: str, generation: int, spec: Mapping[str, Any]) -> Policy:
    try:
        typed = msgspec.convert(spec, PolicySpec)
    except msgspec.ValidationError as error:
        # The API server has checked these two.
        aim = PolicySpec(
            node_selector=spec.get("nodeSelector", {}), priority=spec.get("priority", 0)
        )
        return Policy(name, generation, aim, f"{str(error).replace('`$', '`spec')}.")
    return Policy(name, generation, typed, " ".join(map(str, mistakes(typed))))


def choose(policies: Iterable[Policy], labels: Mapping[str, str]) -> PolicyMatch:
    """The matching policy of the highest priority, and of those the first by name."""
    if product := labels.get(_PRODUCT):
        labels = {**labels, _PRODUCT: _plain_product(product)}
    matching = sorted(
        (each for each in policies if each.spec.node_selector.items() <= labels.items()),
        key=lambda each: (-each.spec.priority, each.name),
    )
    if not matching:
        return PolicyMatch()
    first, *rest = matching
    return PolicyMatch(first, tuple(p.name for p in rest if p.spec.priority == first.spec.priority))


def layout_name(spec: PolicySpec, labels: Mapping[str, str]) -> str:
    """Empty if the cards are to be left as they are."""
    return labels.get(names.LAYOUT_LABEL) or spec.mig.layout


def mistakes(spec: PolicySpec) -> Iterator[FieldError]:
    """What the types let through, and no node could apply."""
    for key, value in spec.node_selector.items():
        # A policy that selected on what it changes could switch itself off and on for ever.
        if re.fullmatch(OUTPUT_LABEL, key) or (key == _PRODUCT and value != _plain_product(value)):
            yield FieldError(
                ("nodeSelector", key),
                "policies themselves change this label. Select on another, such as the "
                f"model's plain name in {_PRODUCT}.",
            )
    for position, rule in enumerate(spec.sharing):
        for key, message in _sharing_mistakes(rule, spec.sharing[:position]):
            yield FieldError(("sharing", position, key), message)
    for position, gpu in enumerate(spec.exclude):
        if message := _reference_mistake(gpu):
            yield FieldError(("exclude", position), message)
    if spec.driver.version and not re.fullmatch(DRIVER_VERSION, spec.driver.version):
        yield FieldError(
            ("driver", "version"), "write it as 580.178.04, or as a branch such as 580."
        )
    if not re.fullmatch(BUDGET, str(spec.driver.upgrade.max_unavailable)):
        path = ("driver", "upgrade", "maxUnavailable")
        yield FieldError(path, "give a number of nodes from 1, or a percentage such as 25%.")


def _plain_product(product: str) -> str:
    return product.partition("-MIG-")[0].removesuffix("-SHARED")


def _sharing_mistakes(rule: Sharing, earlier: Iterable[Sharing]) -> Iterator[tuple[str, str]]:
    if not re.fullmatch(RESOURCE, rule.resource):
        yield "resource", f"name {names.GPU_RESOURCE} or a slice, such as nvidia.com/mig-1g.10gb."
    if rule.rename and not re.fullmatch(NEW_NAME, rule.rename):
        yield "rename", "give a name of up to 40 characters under nvidia.com/, such as gpu.shared."
    for message in filter(None, map(_reference_mistake, rule.gpus)):
        yield "gpus", message
    for other in earlier:
        apart = rule.gpus and other.gpus and not set(rule.gpus) & set(other.gpus)
        if other.resource == rule.resource and not apart:
            yield "resource", "an earlier rule shares the same devices. Give each its own gpus."


def _reference_mistake(gpu: int | str) -> str:
    if isinstance(gpu, int) or re.fullmatch(GPU_UUID, gpu):
        return ""
    return f"{gpu!r} names no GPU. Give an index with no quotes, or a UUID that starts with GPU-."
