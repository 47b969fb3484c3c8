"""The cluster and planning commands, where there is no Linux, no extra and no UTF-8 console."""

import ast
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import gpuyard
from gpuyard.cli.main import COMMANDS, LINUX_ONLY
from tests.unit.packaging import laptop

PORTABLE = [name for name in COMMANDS if name not in LINUX_ONLY]
PORTABLE_PACKAGES = ("cli", "clouds", "compat", "install", "kube", "model", "operate", "planner")
POOL = "pool create big --type t --max 1 --dry-run"
# The exit status of each command, and something that it says.
CASES = {
    **{f"{name} --help": (0, "Usage:") for name in PORTABLE},
    "mig plan --simulate h100-80gb:1 --layout all-balanced": (0, "3g.40gb"),
    "mig plan --simulate a30:1": (0, "Placements"),
    "simulate 任务.csv --boot-time 1m --html 报告.html": (0, "Jobs in \\u4efb\\u52a1.csv"),
    "import 配置.yaml": (0, "kind: GpuPolicy"),
    "apply -f policy.yaml --dry-run": (0, "nothing was applied"),
    "status": (0, ""),
    "top --once": (0, "MEMORY"),
    "pool list": (0, ""),
    "why 任务": (1, "Error"),
    "doctor --bundle bundle.tar.gz": (1, "Wrote bundle.tar.gz"),
    "eks bootstrap a --dry-run": (1, "pip install 'gpuyard[eks]'"),
    f"{POOL} --provider eks --cluster a": (1, "pip install 'gpuyard[eks]'"),
    f"{POOL} --provider aks --cluster a --resource-group a --subscription a": (1, "gpuyard[aks]'"),
    **dict.fromkeys(
        (*LINUX_ONLY, "inspect", "doctor --host", "mig export", "mig plan"), (2, "needs Linux")
    ),
}
FILES = {
    "任务.csv": "submit,duration,gpu\n0,60,1\n",
    "配置.yaml": "version: v1\nflags: {migStrategy: mixed}\n",
    "policy.yaml": "{apiVersion: gpuyard.io/v1alpha1, kind: GpuPolicy, metadata: {name: a}}",
}


class EmptyCluster(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path.startswith("/version"):
            self.answer(200, {"major": "1", "minor": "34", "gitVersion": "v1.34.0"})
        elif self.path.partition("?")[0].endswith("s"):  # A plural, so a list.
            self.answer(200, {"metadata": {"resourceVersion": "1"}, "items": []})
        else:
            self.answer(404, {"kind": "Status", "reason": "NotFound", "message": "not found"})

    def do_PATCH(self):
        stored = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        stored["metadata"]["generation"] = 1
        self.answer(200, stored)

    def answer(self, status, content):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    home = tmp_path_factory.mktemp("laptop")
    for name, text in FILES.items():
        (home / name).write_text(text)
    with ThreadingHTTPServer(("127.0.0.1", 0), EmptyCluster) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        (home / "config").write_text(
            "current-context: a\ncontexts: [{name: a, context: {cluster: a}}]\n"
            f"clusters: [{{name: a, cluster: {{server: 'http://127.0.0.1:{server.server_port}'}}}}]"
        )
        ran = subprocess.run(
            [sys.executable, "-X", "warn_default_encoding", laptop.__file__],
            input="".join(f"{json.dumps(command.split())}\n" for command in CASES).encode(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=home,
            env=os.environ | {"KUBECONFIG": str(home / "config"), "PYTHONIOENCODING": "cp1252"},
        )
        server.shutdown()
    *parts, rest = ran.stdout.decode("cp1252", "replace").split("\0")
    assert ran.returncode == 0, rest
    return dict(zip(CASES, zip(map(int, parts[1::2]), parts[::2], strict=True), strict=True))


@pytest.mark.parametrize("command", CASES)
def test_a_command_works_or_says_what_it_needs(outcomes, command):
    (status, output), (expected, said) = outcomes[command], CASES[command]
    assert (status, said in output) == (expected, True), output


def test_no_path_of_the_portable_code_names_what_windows_lacks():
    """For the branches that an empty cluster does not reach."""
    lacking = {f"{m.__name__}.{n}" for m, names in laptop.UNIX_NAMES.items() for n in names.split()}
    package = Path(gpuyard.__file__).parent
    found = [
        f"{file.relative_to(package)}:{node.lineno}"
        for part in PORTABLE_PACKAGES
        for file in (package / part).rglob("*.py")
        if not file.stem.startswith(LINUX_ONLY)
        for node in ast.walk(ast.parse(file.read_bytes()))
        if _is_unportable(node, lacking)
    ]
    assert found == []


def _is_unportable(node, lacking):
    match node:
        case ast.Import(names=names):
            return any(each.name in laptop.UNIX_MODULES for each in names)
        case ast.Attribute(attr="add_signal_handler"):
            return True
        case ast.Attribute(value=ast.Name(id=module), attr=name):
            return f"{module}.{name}" in lacking
        case ast.Call(func=ast.Attribute(attr="read_text" | "write_text" as method)):
            # Windows would use its code page.
            return len(node.args) + len(node.keywords) == (method == "write_text")
    return False
