"""Runs every benchmark, and prints one table. Needs root, and a machine with nothing else to do."""

from benchmarks import agent, changes, metrics, placement, planner, scale
from benchmarks.report import show

for module in (agent, changes, planner, metrics, placement, scale):
    show(module.measure())
