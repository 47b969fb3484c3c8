"""Runs every benchmark, and prints one table. Needs root, and a machine with nothing else to do."""

from benchmarks import agent, changes, cli, metrics, placement, planner, scale
from benchmarks.report import show

for module in (agent, changes, cli, planner, metrics, placement, scale):
    show(module.measure())
