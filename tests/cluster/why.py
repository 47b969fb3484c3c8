"""Asks `gpuyard why` about a pod in a sandbox."""

from tests.cluster.helpers import eventually
from tests.commands import as_json, gpuyard


def wait_answer(cluster, name, reason, *words):
    """Waits until the answer has this reason and these words, and returns it."""

    def answered():
        status, found = as_json("why", name, sandbox=cluster.sandbox)
        assert found["reason"] == reason, found
        assert all(word in f"{found['cause']} {found['fix']}" for word in words), found
        assert status == (0 if reason in ("Running", "Succeeded") else 1)
        return found

    found = eventually(answered, every=0.3)
    assert gpuyard("why", name, sandbox=cluster.sandbox).stdout.startswith(f"default/{name}: ")
    return found
