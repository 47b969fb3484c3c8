"""Checks for the pitfalls on the way to a GPU pod: `cluster.examine` and `host.examine`."""
