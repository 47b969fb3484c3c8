"""Reads how a node's container runtime is set up. Nothing here changes or calls the runtime."""
