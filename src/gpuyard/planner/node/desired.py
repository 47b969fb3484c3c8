"""Chooses a node's policy and MIG layout. If the policy is refused, the last good one stays."""

from collections.abc import Iterable, Mapping

from msgspec import Struct

from gpuyard.api import names
from gpuyard.api.gpunode import POLICY_APPLIED
from gpuyard.api.meta import Condition, condition
from gpuyard.api.mig import MigConfig
from gpuyard.errors import GpuyardError
from gpuyard.model.hardware import Hardware
from gpuyard.model.policy import Policy, PolicyMatch, layout_name, select_policy
from gpuyard.planner.node.predict import desired_mig_config, hardware_after


class DesiredNodeConfig(Struct, frozen=True, kw_only=True):
    """The policy and the MIG layout that a node should run."""

    policy: Policy
    # The PolicyApplied condition.
    condition: Condition
    layout: str
    # By PCI address. Empty if there is a `layout_error`, so that the cards stay as they are.
    mig_configs: dict[str, MigConfig]
    layout_error: str


def desired_config(
    hardware: Hardware,
    policies: Iterable[Policy],
    labels: Mapping[str, str],
    on_demand: Mapping[str, MigConfig],
    last_good: Policy,
) -> DesiredNodeConfig:
    """Returns the config for a node with `labels`. `on_demand` is from its GpuNode's spec."""

    def attempt(policy: Policy) -> tuple[dict[str, MigConfig], str]:
        try:
            mig_configs = desired_mig_config(
                hardware, policy.spec, layout_name(policy.spec, labels), on_demand
            )
            hardware_after(hardware, policy.spec, mig_configs)
        except GpuyardError as error:
            return {}, str(error)
        return mig_configs, ""

    def works_without_layout(policy: Policy) -> bool:
        try:
            return bool(hardware_after(hardware, policy.spec, {}))
        except GpuyardError:
            return False

    choice = select_policy(policies, labels)
    policy, refusal = choice.policy, choice.policy.error
    mig_configs, error = ({}, "") if refusal else attempt(policy)
    # A policy is not to blame for a layout that came from the label, or from the hardware
    # changing under it.
    if error and policy.spec != last_good.spec:
        by_label = names.LAYOUT_LABEL in labels and works_without_layout(policy)
        refusal = "" if by_label or not policy.name else error
    if refusal:
        policy = last_good
        mig_configs, error = attempt(policy)
    return DesiredNodeConfig(
        policy=policy,
        condition=_condition(choice, refusal, policy, labels),
        layout=layout_name(policy.spec, labels),
        mig_configs=mig_configs,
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
