"""Runs NVIDIA's driver image on the nodes that need it, and rolls out changes of driver."""
