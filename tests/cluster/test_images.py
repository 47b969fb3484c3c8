import json

import pytest

from gpuyard.sandbox.cluster import NodeSpec

pytestmark = pytest.mark.slow

PROBE = """
import ctypes, os, ssl
import aiohttp.web, google.protobuf.descriptor_pool, grpclib.server, msgspec, pynvml, yaml
import gpuyard.agent, sitecustomize

ssl.create_default_context()
for library in ("libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1"):
    ctypes.CDLL(library)
print(os.getuid(), sitecustomize.__file__.rpartition("/gpuyard/")[2])
"""


def test_the_gpuyard_image_runs_python_and_the_agents_requirements_without_root(start_sandbox):
    with start_sandbox(NodeSpec("plain", "none"), install=False) as sandbox:
        container = {
            "name": "probe",
            "image": sandbox.images.gpuyard,
            "command": ["python3", "-c", PROBE],
            "securityContext": {"runAsUser": 1000, "readOnlyRootFilesystem": True},
        }
        pod = {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": "probe"},
            "spec": {"restartPolicy": "Never", "containers": [container]},
        }
        sandbox.kubectl("create", "-f", "-", stdin=json.dumps(pod))
        ended = "--for=jsonpath={.status.containerStatuses[0].state.terminated.reason}"
        sandbox.kubectl("wait", ended, "--timeout=90s", "pod/probe")
        assert sandbox.kubectl("logs", "probe").stdout == (
            "1000 sandbox/simulator/hook/sitecustomize.py\n"
        )
