"""Takes nodes and pods out of service."""
