"""The steps of taking a node out of service that also work without the controller.

`controller.disruption` and `gpuyard pool delete` both build on them.
"""
