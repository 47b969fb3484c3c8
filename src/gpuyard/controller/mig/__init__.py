"""Partitions GPUs on demand, and asks for the eviction of pods that block a MIG layout."""
