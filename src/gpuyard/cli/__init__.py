"""The `gpuyard` command line: `commands` has the subcommands, and `render` formats their output."""
