"""Speed and memory, measured on a sandbox. Each module prints its figures beside their targets."""
