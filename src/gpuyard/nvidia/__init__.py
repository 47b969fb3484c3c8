"""Imports the configuration of NVIDIA's GPU Operator and device plugin, and migrates nodes."""
