"""Pools in a sandbox's simulated cloud, whose machines are real sandbox nodes.

The cloud's API is a ConfigMap for each group: see `gpuyard.api.providers.sandbox`.
"""
