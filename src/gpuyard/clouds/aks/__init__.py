"""Pools on Azure AKS. A pool is one agent pool, unless it adopts several."""
