"""The cloud providers, which create and scale the node groups of a GpuPool.

`provider` defines the two protocols that a cloud implements, and `registry` lists the clouds.
Each cloud is a package with the same layout, of which `sandbox` is the smallest:

    provider.py     names the two classes below, for the registry
    scaling.py      implements NodeGroups: what the controller does all day
    provision/      implements PoolProvisioner: what `gpuyard pool create` and `delete` do once

A package's other modules support scaling. Provisioning may import them, but not the reverse.

To add a cloud, such as `gke`:

1. Add its name to `ProviderName` in `gpuyard.api.pool`. If it has settings of its own, declare
   them in `gpuyard/api/providers/gke.py`, and add that class as a field of `PoolSpec` and to
   `PROVIDER_PARTS`. The flags of `pool create` follow from it. Then run `make generate`.
2. Create `clouds/gke/` with the layout above. Raise the cloud's errors as `CloudError`, with a
   `Cause` chosen by the error's code. Run a blocking SDK in a `calls.SdkThread`. Send each write
   of the controller only once, right after `calls.begin_write()`.
3. Add it to `PROVIDERS` in `registry`. If it needs an SDK, add an extra to `pyproject.toml`,
   to `_EXTRAS` in `registry` and to the Dockerfile. If `gpuyard.install.preflight.platform`
   returns the same name for its clusters, users need not pass `--provider`.
4. Write `tests/clouds/gke/`, a stand-in for the cloud below its SDK, with a `rig` like the other
   clouds'. `tests/cluster/test_pool_contract.py` then checks it against both protocols.
5. Describe it in `docs/gke.md`, with what was verified.
"""
