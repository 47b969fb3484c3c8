"""How a policy stands on one node, and on all of them. Pure."""

from collections.abc import Mapping
from typing import NamedTuple

from gpuyard.api import names
from gpuyard.api.gpunode import POLICY_APPLIED, READY, AppliedPolicy, GpuNodeStatus
from gpuyard.api.meta import Condition, condition, find
from gpuyard.api.policy import PolicyStatus
from gpuyard.model.policy import Policy, PolicyMatch, layout_name
from gpuyard.runtime.text import join_truncated

LAYOUT_OVERRIDDEN = "LayoutOverridden"
APPLYING = "Applying"

_MOST_NAMED = 3


class PolicyNodeStatus(NamedTuple):
    """Each text is empty where there is nothing to say."""

    wins: bool = True
    applied: bool = False
    tie: str = ""
    refusal: str = ""
    wait: str = ""
    override: str = ""


def node_statuses(
    choice: PolicyMatch, labels: Mapping[str, str], report: GpuNodeStatus
) -> dict[str, PolicyNodeStatus]:
    """For one GPU node, by policy: the one that wins it, and those that tie with that one."""
    policy = choice.policy
    if not policy.name:
        return {}
    tie = ""
    if choice.tied:
        tie = f"{', '.join([policy.name, *choice.tied])} tie, and {policy.name} is first by name."
    applied = report.policy == AppliedPolicy(name=policy.name, generation=policy.generation)
    own, asked = policy.spec.mig.layout, layout_name(policy.spec, labels)
    refusal = wait = ""
    if not applied:
        said = find(report.conditions, POLICY_APPLIED)
        refusal = (said.message or said.reason) if said and said.status == "False" else ""
        wait = "The agent has not taken it up yet."
    elif (layout := report.layout) and layout.name == own == asked and layout.state != "success":
        wait = f"The layout {own} is {layout.state}. {layout.message}".rstrip()
        refusal = (layout.message or wait) if layout.state == "failed" else ""
    override = f"{asked} replaces {own}." if own and asked != own else ""
    return {
        policy.name: PolicyNodeStatus(True, applied, tie, refusal, wait, override),
        **dict.fromkeys(choice.tied, PolicyNodeStatus(wins=False, tie=tie)),
    }


def summarize(policy: Policy, nodes: Mapping[str, PolicyNodeStatus]) -> PolicyStatus:
    """The policy's status, with no times in its conditions."""
    won = sum(each.wins for each in nodes.values())
    conditions = [_readiness(policy, nodes, won)]
    if where := _listed({name: each.override for name, each in nodes.items()}):
        message = (
            f"The node label {names.LAYOUT_LABEL} wins over mig.layout. {where} To follow the "
            f"policy: kubectl label node NODE {names.LAYOUT_LABEL}-"
        )
        conditions.append(condition(LAYOUT_OVERRIDDEN, True, "NodeLabel", message))
    applied = sum(each.applied for each in nodes.values())
    return PolicyStatus(conditions=tuple(conditions), nodes=won, applied=applied)


def _readiness(policy: Policy, nodes: Mapping[str, PolicyNodeStatus], won: int) -> Condition:
    if policy.mistake:
        message = f"{policy.mistake} Until this is corrected, nodes keep their last good policy."
        return condition(READY, False, "Invalid", message)
    if where := _listed({name: each.tie for name, each in nodes.items()}):
        message = f"{where} Give them different priorities, or selectors that do not overlap."
        return condition(READY, False, "Tied", message)
    if where := _listed({name: each.refusal for name, each in nodes.items()}):
        return condition(READY, False, "Refused", where)
    if where := _listed({name: each.wait for name, each in nodes.items()}):
        return condition(READY, False, APPLYING, where)
    if not won:
        message = "No GPU node matches it, or those that do have a policy of higher priority."
        return condition(READY, True, "NoNodes", message)
    return condition(READY, True, "Applied", f"All its nodes run generation {policy.generation}.")


def _listed(texts: Mapping[str, str]) -> str:
    """What is said of each node, with nodes that say the same together, and of bounded length."""
    groups: dict[str, list[str]] = {}
    for node in sorted(node for node, text in texts.items() if text):
        groups.setdefault(texts[node], []).append(node)
    common = sorted(groups.items(), key=lambda group: -len(group[1]))
    parts = [
        f"On {join_truncated(nodes, _MOST_NAMED)}: {text[:500]}"
        for text, nodes in common[:_MOST_NAMED]
    ]
    if rest := [node for _, nodes in common[_MOST_NAMED:] for node in nodes]:
        parts.append(f"See also {join_truncated(rest, _MOST_NAMED)}.")
    return " ".join(parts)
