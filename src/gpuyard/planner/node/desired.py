"""What a node should run: the policy that wins it, or its last good one if that is refused."""

from collections.abc import Iterable, Mapping

from msgspec import Struct

from gpuyard.api import names
from gpuyard.api.gpunode import POLICY_APPLIED
from gpuyard.api.meta import Condition, condition
from gpuyard.api.mig import MigConfig
from gpuyard.errors import GpuyardError
from gpuyard.model.hardware import Hardware
from gpuyard.model.policy import Policy, PolicyMatch, choose, layout_name
from gpuyard.planner.node.predict import desired_mig_config, hardware_after


class DesiredNodeConfig(Struct, frozen=True, kw_only=True):
    """A layout with a `layout_error` wants nothing, so the cards stay as they are."""

    policy: Policy
    condition: Condition
    layout: str
    wanted: dict[str, MigConfig]
    layout_error: str


def desired_config(
    hardware: Hardware,
    policies: Iterable[Policy],
    labels: Mapping[str, str],
    on_demand: Mapping[str, MigConfig],
    last_good: Policy,
) -> DesiredNodeConfig:
    def attempt(policy: Policy) -> tuple[dict[str, MigConfig], str]:
        try:
            wanted = desired_mig_config(
                hardware, policy.spec, layout_name(policy.spec, labels), on_demand
            )
            hardware_after(hardware, policy.spec, wanted)
        except GpuyardError as error:
            return {}, str(error)
        return wanted, ""

    def works_uncut(policy: Policy) -> bool:
        try:
            return bool(hardware_after(hardware, policy.spec, {}))
        except GpuyardError:
            return False

    choice = choose(policies, labels)
    policy, refusal = choice.policy, choice.policy.mistake
    wanted, error = ({}, "") if refusal else attempt(policy)
    # A policy is not to blame for a layout that came from the label, or from the hardware
    # changing under it.
    if error and policy.spec != last_good.spec:
        by_label = names.LAYOUT_LABEL in labels and works_uncut(policy)
        refusal = "" if by_label or not policy.name else error
    if refusal:
        policy = last_good
        wanted, error = attempt(policy)
    return DesiredNodeConfig(
        policy=policy,
        condition=_condition(choice, refusal, policy, labels),
        layout=layout_name(policy.spec, labels),
        wanted=wanted,
        layout_error=error,
    )


def _condition(
    choice: PolicyMatch, refusal: str, running: Policy, labels: Mapping[str, str]
) -> Condition:
    name = choice.policy.name
    if refusal:
        kept = f"generation {running.generation} of {running.name}" if running.name else "no policy"
        message = f"Policy {name} is refused, and the node stays on {kept}. {refusal}"
        return condition(POLICY_APPLIED, False, "Refused", message)
    if not name:
        return condition(POLICY_APPLIED, True, "NoPolicy", "No policy selects this node.")
    message = f"The node runs generation {running.generation} of {name}."
    own, label = running.spec.mig.layout, labels.get(names.LAYOUT_LABEL)
    if own and label and label != own:
        message += f" The label {names.LAYOUT_LABEL}={label} overrides its layout, {own}."
    if choice.tied:
        message += f" {', '.join(choice.tied)} ties with it, and loses by name. Change a priority."
    return condition(POLICY_APPLIED, True, "Tied" if choice.tied else "Applied", message)
