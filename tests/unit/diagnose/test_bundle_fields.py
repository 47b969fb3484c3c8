"""The support bundle holds only the fields that it lists, whatever the cached pod decodes."""

import msgspec

from gpuyard.api.names import GPU_RESOURCE
from gpuyard.diagnose.doctor import bundle
from tests.memory import builders


async def test_a_pods_scheduling_constraints_stay_out_of_the_bundle(api_server):
    spec = {"nodeSelector": {"customer": "a"}, "tolerations": [{"key": "customer"}], "priority": 5}
    api_server.add(builders.pod("p", {GPU_RESOURCE: 1}, node="n", patch={"spec": spec}))
    (pod,) = msgspec.to_builtins((await bundle.collect(api_server.client()))["pods.json"])
    assert pod["spec"].keys() == {"nodeName", "containers"}
