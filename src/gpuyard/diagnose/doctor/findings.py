"""What the checks report."""

from collections.abc import Iterable, Mapping

from msgspec import Struct


class Finding(Struct, frozen=True, rename="camel"):
    """`where` names the nodes, pods or policies. One that is no `problem` is only worth knowing."""

    reason: str
    message: str
    next_step: str = ""
    where: tuple[str, ...] = ()
    problem: bool = True


class Check(Struct, frozen=True):
    name: str
    ok: bool
    findings: list[Finding]


def checks(found: Mapping[str, Iterable[Finding]]) -> list[Check]:
    """Findings that differ only in their place become one."""
    merged = {name: _merge(findings) for name, findings in found.items()}
    return [Check(name, not any(f.problem for f in each), each) for name, each in merged.items()]


def _merge(findings: Iterable[Finding]) -> list[Finding]:
    places: dict[tuple[str, str, str, bool], list[str]] = {}
    for each in findings:
        key = each.reason, each.message, each.next_step, each.problem
        places.setdefault(key, []).extend(each.where)
    return [
        Finding(reason, message, next_step, tuple(dict.fromkeys(where)), problem)
        for (reason, message, next_step, problem), where in places.items()
    ]


def secure_boot(*where: str) -> Finding:
    return Finding(
        "SecureBoot",
        "Secure Boot is on, so a driver that is compiled on the node will not load.",
        "At the next change of driver or kernel, use signed modules.",
        where,
        problem=False,
    )


def no_slices(gpu: str, *where: str) -> Finding:
    return Finding(
        "MigWithoutSlices",
        f"{gpu} has MIG on and no slices, so it offers nothing. Slices do not outlast a reboot.",
        "Name a layout in a GpuPolicy, which cuts them at each boot; all-disabled turns MIG off.",
        where,
    )
