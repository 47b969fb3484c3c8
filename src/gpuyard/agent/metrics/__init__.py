"""The node's metrics: dcgm-exporter's, under its names, and gpuyard's own."""

from gpuyard.agent.metrics.exporter import Metrics
from gpuyard.agent.metrics.view import View

__all__ = ["Metrics", "View"]
