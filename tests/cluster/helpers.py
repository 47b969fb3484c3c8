"""Drives a sandbox the way a user would, through its API server."""

import asyncio
import contextlib
import itertools
import json
import os
import signal
import threading
import time
from pathlib import Path

import pytest

from gpuyard.api import names
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.errors import NotFound
from gpuyard.sandbox.images import BUSYBOX

# A folder from `gpuyard sandbox fetch`, for machines with no network.
BINARIES = Path(folder) if (folder := os.environ.get("GPUYARD_BINARIES")) else None
GPU = names.GPU_RESOURCE
STAY = "trap exit TERM; sleep 3600 & wait"
_numbers = itertools.count()


def eventually(look, seconds=60, every=0.1, explain=None):
    """The first true result of `look`. Its own assertions count as "not yet".

    A slow look, or one late in a long wait, is repeated less often, or waiting would take the CPU
    from what is waited for.
    """
    first = time.monotonic()
    while True:
        late = (began := time.monotonic()) > first + seconds
        try:
            if result := look():
                return result
        except AssertionError as error:
            if late:
                if explain:
                    error.add_note(str(explain()))
                raise
        if late:
            pytest.fail(f"still {result!r} after {seconds} s")
        pause = max(15 * (time.monotonic() - began), (began - first) / 8)
        time.sleep(max(every, min(0.5, pause)))


@contextlib.contextmanager
def repeating(step, seconds):
    """Calls `step` again and again in a thread. What it raises is raised at the end."""
    done, errors = threading.Event(), []

    def repeat():
        try:
            while not done.wait(seconds):
                step()
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        if errors:
            raise errors[0]


def pod(node, script=STAY, *, gpus=1, resource=GPU, image=BUSYBOX, spec=None, **container):
    container = {"name": "main", "image": image, "command": ["sh", "-c", script], **container}
    if gpus:
        container["resources"] = {"limits": {resource: str(gpus)}}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": f"pod-{next(_numbers)}", "namespace": "default"},
        "spec": {
            "nodeSelector": {"kubernetes.io/hostname": node} if node else {},
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
            "containers": [container],
            **(spec or {}),
        },
    }


class Cluster:
    """A sandbox with a blocking API client. Objects are plain dicts."""

    def __init__(self, sandbox):
        self.sandbox = sandbox
        self._loop = asyncio.Runner()
        self._client = Client(sandbox.connection())

    def __enter__(self):
        self._loop.run(self._client.__aenter__())
        return self

    def __exit__(self, *error):
        self._loop.run(self._client.__aexit__(*error))
        self._loop.close()

    def api(self, method, *arguments, **options):
        return self._loop.run(getattr(self._client, method)(*arguments, **options))

    def get(self, kind, name, namespace=None):
        with contextlib.suppress(NotFound):
            return self.api("get", kind, name, dict, namespace=namespace)
        return {}

    def node(self, name):
        return self.get(kinds.NODE, name)

    def labels(self, node):
        return self.node(node)["metadata"]["labels"]

    def allocatable(self, node, resource=GPU):
        return int(self.node(node)["status"]["allocatable"].get(resource, 0))

    def wait_allocatable(self, node, count, resource=GPU, seconds=60):
        def reached():
            assert self.allocatable(node, resource) == count
            return True

        eventually(reached, seconds, explain=lambda: self.report(node))

    def report(self, node):
        return self.get(kinds.GPU_NODE, node).get("status", {})

    def condition(self, node, type):
        conditions = self.report(node).get("conditions", [])
        return next((each for each in conditions if each["type"] == type), {})

    def wait_reason(self, node, type, reason):
        def reached():
            condition = self.condition(node, type)
            assert condition.get("reason") == reason, condition
            return condition

        return eventually(reached)

    def layout(self, node):
        return self.report(node).get("layout", {})

    def set_layout(self, node, name, until="success"):
        """Labels the node, and returns its layout's status once that is in the state `until`."""
        self.api("patch", kinds.NODE, node, {"metadata": {"labels": {names.LAYOUT_LABEL: name}}})

        def reached():
            layout, label = self.layout(node), self.labels(node).get(names.LAYOUT_STATE_LABEL)
            expected = (name, until, until) if name else (None, None, None)
            assert (layout.get("name"), layout.get("state"), label) == expected, layout
            return [layout]

        return eventually(reached)[0]

    def set_policy(self, name="test", **spec):
        head = {"apiVersion": names.API_VERSION, "kind": "GpuPolicy", "metadata": {"name": name}}
        self.api("apply", {**head, "spec": spec})

    def placeholders(self):
        return self.api("list", kinds.POD, dict, labels=names.PLACEHOLDER_LABEL)

    def events(self, name, reason):
        fields = f"involvedObject.name={name},reason={reason}"
        return self.api("list", kinds.EVENT, dict, fields=fields)

    def agent(self, node):
        """The node's agent pod, or None. Of two, it is the older one while that runs."""
        pods = self.api(
            "list",
            kinds.POD,
            dict,
            labels=f"app.kubernetes.io/name={names.AGENT}",
            fields=f"spec.nodeName={node}",
        )

        def rank(pod):
            runs = any(
                "running" in it["state"] for it in pod["status"].get("containerStatuses", ())
            )
            return not runs, pod["metadata"]["creationTimestamp"]

        return min(pods, key=rank, default=None)

    def run_agents_as(self, script, node):
        """Gives the agents this Python in place of their command, and waits for that node's."""
        container = {"name": "agent", "command": ["python3", "-c", script]}
        template = {"spec": {"containers": [container]}}
        patch = json.dumps({"spec": {"minReadySeconds": 0, "template": template}})
        self.sandbox.kubectl("-n", names.NAMESPACE, "patch", "ds", names.AGENT, "-p", patch)

        def replaced():
            agent = self.agent(node)
            return agent and script in agent["spec"]["containers"][0]["command"] and is_ready(agent)

        eventually(replaced)
        self.wait_serving(node)

    def wait_serving(self, node):
        """A new agent is ready while it stands by, a moment before it has the node."""
        name = self.agent(node)["metadata"]["name"]
        probe = f"{kinds.POD.path(name, names.NAMESPACE)}:{names.AGENT_PORT}/proxy/readyz"
        eventually(lambda: not self.sandbox.kubectl("get", "--raw", probe, check=False).returncode)

    def processes(self, node, module):
        """Host process IDs of the agent's `python -m module` on that node."""
        return self.processes_of(self.agent(node), module)

    def processes_of(self, pod, module):
        return self.processes_running(pod, ["-m", module])

    def processes_running(self, pod, words):
        uid, part, found = pod["metadata"]["uid"], "\0".join([*words, ""]), []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                runs_it = part in (process / "cmdline").read_text(errors="replace")
                if runs_it and uid in (process / "mountinfo").read_text():
                    found.append(int(process.name))
        return found

    def create(self, manifest):
        return self.api("create", manifest)["metadata"]["name"]

    def pod(self, name):
        return self.get(kinds.POD, name, "default")

    def wait_phase(self, name, *phases, seconds=90):
        def reached():
            status = self.pod(name)["status"]
            if status["phase"] == "Failed" and "Failed" not in phases:
                logs = self.sandbox.kubectl("logs", name, check=False).stdout
                pytest.fail(f"{name} failed: {status}\n{logs}")
            assert status["phase"] in phases, status
            return status

        return eventually(reached, seconds, explain=lambda: self.events(name, "Failed"))

    def wait_unschedulable(self, name):
        return eventually(lambda: self.events(name, "FailedScheduling"))[0]["message"]

    def start(self, manifest):
        name = self.create(manifest)
        self.wait_phase(name, "Running")
        return name

    def run(self, manifest, seconds=90):
        """Runs a pod to its end, and returns what it printed."""
        name = self.create(manifest)
        self.wait_phase(name, "Succeeded", seconds=seconds)
        return self.sandbox.kubectl("logs", name).stdout

    def shell(self, name, script):
        return self.sandbox.kubectl("exec", name, "--", "sh", "-c", script).stdout

    def container(self, name):
        """Equal at two moments only if the pod's container has run undisturbed in between."""
        status = self.pod(name)["status"]["containerStatuses"][0]
        return status["containerID"], status["state"], status["restartCount"]

    def delete(self, name):
        self.api("delete", kinds.POD, name, namespace="default")

    def clear(self):
        def pods():
            return self.api("list", kinds.POD, dict, namespace="default")

        for each in pods():
            with contextlib.suppress(NotFound):
                self.delete(each["metadata"]["name"])
        eventually(lambda: not pods())


def kill(pids, number=signal.SIGKILL):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def is_ready(pod):
    conditions = pod["status"].get("conditions", [])
    return any(each["type"] == "Ready" and each["status"] == "True" for each in conditions)
