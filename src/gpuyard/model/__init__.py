"""Values and pure functions that describe GPUs, their health, and what a node advertises."""
