"""Pools in a sandbox."""
