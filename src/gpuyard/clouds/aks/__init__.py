"""Pools on Azure AKS: one agent pool each."""
