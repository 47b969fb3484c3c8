"""Runs NVIDIA's driver image on the nodes that need it, and rolls changes of driver through."""

from gpuyard.controller.drivers.reconciler import Drivers

__all__ = ["Drivers"]
