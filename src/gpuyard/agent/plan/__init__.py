"""The pure decisions that make up the agent's reconcile, with their input and output types."""
