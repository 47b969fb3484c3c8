"""Commands and terminal output: a thin layer over the Python API."""
