"""The fake libnvidia-ml. `library` dispatches each C call to a function of the other modules."""
