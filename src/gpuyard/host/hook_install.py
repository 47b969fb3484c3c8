"""Installs the CDI hook on a node, and proves that the node can execute it.

The agent runs this module as a child process, with the path of the node's root, and reads the
outcome from its output as JSON.
"""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from gpuyard.hook.main import SELF_TEST, SELF_TEST_PASSED
from gpuyard.host import hook_bundle
from gpuyard.host.node_paths import CDI_SPEC, HOOK_PLACES
from gpuyard.host.root import Root

_SHELL = "/bin/sh"
_NOBODY = 65534
_SELF_TEST_SECONDS = 20


class NotInstalled(Exception):
    """The hook cannot run from one directory of the node, or from any. The text says why."""


def install(root: Root) -> str:
    """Installs the hook in the first of `HOOK_PLACES` where it runs. Returns the directory."""
    if not _has_shell(root) and root.read("/sys/fs/selinux/enforce") == "1":
        # A self-test in the agent's SELinux domain does not show what the runtime's may execute.
        raise NotInstalled(
            "SELinux may forbid the runtime to execute it, and the node has no shell to keep "
            "that from failing containers"
        )
    files = hook_bundle.sources()
    version = hook_bundle.version(files)
    reasons = []
    for place in HOOK_PLACES:
        if not root.locate(place.base).is_dir():
            continue
        try:
            directory = _install_in(root, place.base, place.path, files, version)
        except (NotInstalled, OSError) as error:
            reasons.append(f"{place.path}: {getattr(error, 'strerror', None) or error}")
        else:
            _remove_unused_versions(root, version)
            return directory
    raise NotInstalled("; ".join(reasons))


def command(root: Root, directory: str) -> list[str]:
    """Returns the hook's command for the CDI spec, without the hook's arguments.

    The hook cannot hide its own failure to start, a crash or a kill. A shell around the hook can,
    so that even a deleted hook fails no container.
    """
    shell = [_SHELL, "-c", '"$@"; exit 0', "gpuyard-cdi-hook"] if _has_shell(root) else []
    return [*shell, *hook_bundle.command(directory)]


def _has_shell(root: Root) -> bool:
    return root.locate(_SHELL).is_file()


def _install_in(root: Root, base: str, place: str, files: Mapping[str, Path], version: str) -> str:
    if os.statvfs(root.locate(base)).f_flag & os.ST_NOEXEC:
        raise NotInstalled("mounted with noexec")
    directory, folder = f"{place}/{version}", root.locate(place)
    if (folder / version).is_dir() and not _self_test_failure(root, directory):
        return directory
    # A version is tested under another name, so its own name never leads to a partial copy.
    draft = folder / "draft"
    try:
        shutil.rmtree(draft, ignore_errors=True)
        hook_bundle.write(files, draft)
        if failure := _self_test_failure(root, f"{place}/{draft.name}"):
            raise NotInstalled(failure)
        shutil.rmtree(folder / version, ignore_errors=True)
        draft.rename(folder / version)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return directory


def _self_test_failure(root: Root, directory: str) -> str:
    """Runs the hook's self-test under the node's root, as nobody. Returns the error, or ""."""

    def enter_node() -> None:
        os.chroot(root.path)
        os.chdir("/")
        os.setgroups([])
        os.setgid(_NOBODY)
        os.setuid(_NOBODY)

    try:
        finished = subprocess.run(
            [*command(root, directory), SELF_TEST],
            env=hook_bundle.ENVIRONMENT,
            preexec_fn=enter_node,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SELF_TEST_SECONDS,
        )
    except (OSError, subprocess.SubprocessError) as error:
        return str(error)
    if finished.stdout.strip() == SELF_TEST_PASSED:
        return ""
    return finished.stderr.strip().rpartition("\n")[2] or "its self-test failed"


def _remove_unused_versions(root: Root, version: str) -> None:
    """Removes old versions of the hook, except the one that the current CDI spec still names."""
    spec = root.read(CDI_SPEC)
    for place in HOOK_PLACES:
        folder = root.resolve(place.path)
        for name in root.names(folder):
            if name != version and f"{place.path}/{name}/" not in spec:
                shutil.rmtree(root / f"{folder}/{name}", ignore_errors=True)


def main(root: Root) -> None:
    """Installs the hook and prints the outcome as JSON."""
    os.umask(0o022)
    try:
        directory = install(root)
    except NotInstalled as error:
        print(json.dumps({"failure": str(error)}))
        return
    environment = [f"{name}={value}" for name, value in hook_bundle.ENVIRONMENT.items()]
    outcome = {"command": command(root, directory), "environment": environment}
    print(json.dumps({"directory": directory, **outcome}))


if __name__ == "__main__":
    main(Root(Path(sys.argv[1])))
