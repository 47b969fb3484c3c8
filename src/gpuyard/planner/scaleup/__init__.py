"""Which nodes to buy for the pods that wait."""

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
