"""The middle test tier: real agent and controller code on virtual time and an in-memory API server.

Every async test under tests/unit can ask for the fixtures `virtual_clock` and `api_server`:

    async def test_a_slice_is_cut(api_server, virtual_clock):
        api_server.add(*builders.gpu_machine("a", "h100-80gb", layout="on-demand"))
        async with running(Thing(api_server.client(), virtual_clock).run()):
            api_server.add(builders.pod("p", {"nvidia.com/mig-3g.40gb": 1}))
            await asyncio.sleep(600)  # Takes no real time.
            await until(lambda: api_server.events("Slicing"))
        assert api_server.get(kinds.GPU_NODE, "a")["spec"]["onDemand"]

clock.VirtualClock
    A `Clock` that also drives the event loop. Code that reads `time.time()` or `time.monotonic()`
    directly still sees real time, so pass the clock in. In a stand-in that runs in a thread, such
    as a slow cloud call, wait with `virtual_clock.sleep_in_thread(seconds)`.
tasks.running, tasks.until, tasks.settle
    Run coroutines for the length of a block, wait for a condition, or let all ready work finish.
server.ApiServer
    `client(manager)` is the real `Client` with only its HTTP exchange replaced.
    To arrange and inspect, with no `await`: `add`, `get`, `objects`, `patch`, `delete`, `events`.
    `requests` and `calls(verb, kind)` record what clients sent.
    Faults: `fail`, `stalled_watches`, `end_watches`, `compact`.
builders
    Manifests: `node`, `gpu_node`, `gpu_machine` (both), `pod`, `agent_pod`, `gpu_policy`,
    `gpu_pool` and `disruption_budget`.
contract.ClientContract
    The tests that both this server and a real one pass. Add one for each behaviour you add.

There is no scheduler, kubelet, RBAC, admission or CEL, and of Kubernetes' controllers only garbage
collection and the arithmetic of disruption budgets. So the test binds pods, and a deleted pod stays
Terminating until `delete(..., force=True)` unless `pod_shutdown_seconds` is set. Namespaces need
not exist. gpuyard's resources are checked against their schemas, built-in kinds only for labels.
Pages of a list are one snapshot, and `cached=True` is never stale. Races belong in tests/cluster.
"""

import pytest

pytest.register_assert_rewrite("tests.memory.contract")
