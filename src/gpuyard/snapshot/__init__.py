"""Turns API objects into the planner's input."""
