"""The trace simulator behind `gpuyard simulate`.

It replays a trace of jobs in virtual time with whole GPUs, the best static MIG layout and on-demand
MIG, using the same planners as the agent and the controller.
"""
