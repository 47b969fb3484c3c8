"""Readers for files that people write: policies, and the formats of NVIDIA's stack."""
