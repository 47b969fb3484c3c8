"""Pools on OpenShift."""
