"""What `gpuyard status` says of a node whose agent is being upgraded."""

from gpuyard.cli.commands.status import draw
from gpuyard.diagnose import gpunodes
from tests.memory import builders


async def test_status_names_a_new_agent_that_cannot_start_beside_the_old_one(api_server):
    running = {"state": {"running": {}}, "started": True}
    unpulled = {"state": {"waiting": {"reason": "ImagePullBackOff"}}}
    api_server.add(builders.node("a"), builders.gpu_node("a"))
    for name, day, container in (("old", 1, running), ("new", 2, unpulled)):
        metadata = {"name": name, "creationTimestamp": f"2026-01-0{day}T00:00:00Z"}
        patch = {"metadata": metadata, "status": {"containerStatuses": [container]}}
        api_server.add(builders.agent_pod("a", patch=patch))
    said = " ".join(line.plain for line in draw(await gpunodes.read(api_server.client())))
    assert "ImagePullBackOff" in said
    assert "--rollback" in said
    assert "STALE" not in said
