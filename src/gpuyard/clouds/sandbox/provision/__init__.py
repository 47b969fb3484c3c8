"""Creates and deletes pools in a sandbox's simulated cloud."""
