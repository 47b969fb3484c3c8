"""Pure values: GPUs, what a node offers, and its labels."""
