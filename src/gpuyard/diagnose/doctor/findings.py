"""The result types of `gpuyard doctor`, and the findings that host and cluster checks share."""

from collections.abc import Iterable, Mapping

from msgspec import Struct


class Finding(Struct, frozen=True, rename="camel"):
    """A problem or, if `problem` is False, a note. `where` names the nodes, pods or policies."""

    reason: str
    message: str
    next_step: str = ""
    where: tuple[str, ...] = ()
    problem: bool = True


class Check(Struct, frozen=True):
    """The findings on one topic. `ok` means that none of them is a problem."""

    name: str
    ok: bool
    findings: list[Finding]


def checks(found: Mapping[str, Iterable[Finding]]) -> list[Check]:
    """Returns a Check for each topic, merging the findings that differ only in `where`."""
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
        f"{gpu} has MIG on and no slices, so it advertises nothing. Slices do not outlast a "
        "reboot.",
        "Name a layout in a GpuPolicy, which recreates them at each boot; all-disabled turns MIG "
        "off.",
        where,
    )
