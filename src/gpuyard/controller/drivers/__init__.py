"""Runs NVIDIA's driver image on the nodes that need it, and rolls changes of driver through."""

from gpuyard.controller.drivers.reconciler import DriverController

__all__ = ["DriverController"]
