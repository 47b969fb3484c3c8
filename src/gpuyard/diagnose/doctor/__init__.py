"""The checks of `gpuyard doctor`. `cluster.examine` and `host.examine` run them."""
