"""Pools on Amazon EKS. A pool has one managed node group in each availability zone."""
