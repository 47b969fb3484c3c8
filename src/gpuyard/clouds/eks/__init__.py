"""Pools on Amazon EKS: a managed node group in each zone."""
