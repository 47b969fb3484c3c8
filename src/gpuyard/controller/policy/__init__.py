"""Writes the status of each GpuPolicy."""
