"""Pools on Amazon EKS: a managed node group in each zone."""

from gpuyard.clouds.eks.pool import Pool

__all__ = ["Pool"]
