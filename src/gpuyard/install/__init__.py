"""Installs, upgrades and uninstalls gpuyard, and generates its manifests and Helm chart."""
