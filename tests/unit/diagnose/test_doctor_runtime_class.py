"""`doctor` compares the RuntimeClass nvidia with the handlers that a node reports."""

import msgspec
import pytest

from gpuyard.api.gpunode import HostStatus
from gpuyard.api.runtime import RuntimeStatus
from gpuyard.diagnose.doctor import runtime_class
from gpuyard.kube.pod_detail import PodDetail
from tests.unit.diagnose.test_causes import node, view_of

ELSEWHERE = {"nodeSelector": {"pool": "other"}}


@pytest.mark.parametrize(
    ("stored", "handlers", "named_by_pod", "problems"),
    [
        ({"handler": "runc"}, ("nvidia",), "nvidia", [True]),
        ({"handler": "runc"}, ("nvidia",), "gvisor", [False]),
        ({"handler": "nvidia"}, ("nvidia", "nvidia-cdi"), "nvidia", []),
        ({"handler": "nvidia"}, (), "nvidia", []),
        ({"handler": "nvidia", "scheduling": ELSEWHERE}, ("runc",), "nvidia", []),
        (None, ("runc",), "", []),
    ],
    ids=["in-use", "unused", "present", "unknown-handlers", "other-nodes", "no-class"],
)
def test_a_missing_handler_is_found(stored, handlers, named_by_pod, problems):
    report = node(host=HostStatus(runtime=RuntimeStatus(handlers=handlers)))
    pod = msgspec.convert({"spec": {"runtimeClassName": named_by_pod}}, PodDetail)
    found = msgspec.convert(stored, runtime_class.RuntimeClass | None)
    findings = runtime_class.examine(found, view_of(report, pod))
    assert [(each.reason, each.where, each.problem) for each in findings] == [
        ("RuntimeHandlerMissing", ("n",), problem) for problem in problems
    ]
