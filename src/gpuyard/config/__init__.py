"""Reads, validates and writes gpuyard's own YAML files, with line numbers in every error."""
