"""Plans scale-up: what a pool's new node would be like, and how many to add for pending pods."""

from gpuyard.planner.scaleup.plan import (
    NodeGroupOption,
    NoScaleUpReason,
    ScaleUpPlan,
    plan_scale_up,
)
from gpuyard.planner.scaleup.templates import TemplateNode, template_node

__all__ = [
    "NoScaleUpReason",
    "NodeGroupOption",
    "ScaleUpPlan",
    "TemplateNode",
    "plan_scale_up",
    "template_node",
]
