"""One module for each subcommand of `gpuyard`."""
