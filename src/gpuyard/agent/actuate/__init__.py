"""The parts of the agent that change the node: MIG layouts, CDI files, CUDA checks, reboots."""
