"""Turns API objects into the planner's input. `cluster.ClusterSnapshot` is the whole of it."""
