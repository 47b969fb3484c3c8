"""NVIDIA GPUs under Kubernetes with one agent, one controller and one command."""

__version__ = "0.1.0"
