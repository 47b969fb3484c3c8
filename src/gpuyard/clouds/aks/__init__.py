"""Pools on Azure AKS: one agent pool each."""

from gpuyard.clouds.aks.pool import Pool

__all__ = ["Pool"]
