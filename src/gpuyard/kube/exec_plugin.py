"""Runs a kubeconfig's exec plugin, such as `aws eks get-token` or `kubelogin`, as kubectl does.

The plugin prints an ExecCredential. Its standard error is the user's, so that prompts show.
"""

import asyncio
import os
import subprocess
from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec

from gpuyard.kube.errors import KubeError

# Long enough for a person to log in with a browser.
LOGIN_SECONDS = 300

_TRY_KUBECTL = "Run `kubectl version` with that context, and log in if it asks you to."


class _Variable(msgspec.Struct):
    name: str
    value: str


class ExecConfig(msgspec.Struct, rename="camel"):
    """The `exec` section of a kubeconfig's user."""

    api_version: str
    command: str
    args: list[str] | None = None
    env: list[_Variable] | None = None
    install_hint: str = ""
    provide_cluster_info: bool = False
    interactive_mode: Literal["Never", "IfAvailable", "Always", ""] = ""


class ExecCredentialStatus(msgspec.Struct, rename="camel"):
    """What a plugin hands out: a token, a client certificate with its key in PEM, or both."""

    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: Annotated[datetime, msgspec.Meta(tz=True)] | None = None


class _ExecCredential(msgspec.Struct, rename="camel"):
    api_version: str
    status: ExecCredentialStatus


async def run(
    config: ExecConfig, cluster: Mapping[str, Any], *, timeout: float = LOGIN_SECONDS
) -> ExecCredentialStatus:
    """Runs the plugin and returns its credentials. It is told of `cluster` only if it asks."""
    program = f"the login program {config.command}"
    interactive = config.interactive_mode != "Never" and os.isatty(0)
    if config.interactive_mode == "Always" and not interactive:
        raise KubeError(
            f"{program} has `interactiveMode: Always`, and standard input is not a terminal.",
            "Run the command in a terminal, with nothing piped into it.",
        )
    spec: dict[str, Any] = {"interactive": interactive}
    if config.provide_cluster_info:
        spec["cluster"] = cluster
    request = {"apiVersion": config.api_version, "kind": "ExecCredential", "spec": spec}
    environment = {
        **os.environ,
        **{each.name: each.value for each in config.env or ()},
        "KUBERNETES_EXEC_INFO": msgspec.json.encode(request).decode(),
    }
    try:
        process = subprocess.Popen(
            [config.command, *(config.args or ())],
            env=environment,
            stdin=None if interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
        )
    except (OSError, ValueError) as error:
        raise KubeError(
            f"{program} cannot be started: {getattr(error, 'strerror', error)}.",
            config.install_hint.strip() or "Install it, or correct `exec` in the kubeconfig.",
        ) from error
    try:
        output = await asyncio.to_thread(_output_of, process, timeout)
    except subprocess.TimeoutExpired:
        raise KubeError(f"{program} did not finish within {timeout} s.", _TRY_KUBECTL) from None
    finally:
        process.kill()  # In case this task was cancelled.
    if process.returncode:
        raise KubeError(f"{program} failed with exit status {process.returncode}.", _TRY_KUBECTL)
    return _decode(program, output, config.api_version)


def _output_of(process: subprocess.Popen[bytes], timeout: float) -> bytes:
    with process:
        try:
            return process.communicate(timeout=timeout)[0]
        finally:
            process.kill()


def _decode(program: str, output: bytes, api_version: str) -> ExecCredentialStatus:
    try:
        credential = msgspec.json.decode(output, type=_ExecCredential)
    except ValueError as error:
        raise KubeError(f"{program} printed no ExecCredential: {error}.", _TRY_KUBECTL) from error
    status = credential.status
    if credential.api_version != api_version:
        raise KubeError(
            f"{program} answered in {credential.api_version}, and not in {api_version}.",
            "Update the program, or correct `exec.apiVersion` in the kubeconfig.",
        )
    if bool(status.client_certificate_data) != bool(status.client_key_data):
        raise KubeError(f"{program} gave a certificate or a key, but not both.", _TRY_KUBECTL)
    if not (status.token or status.client_key_data):
        raise KubeError(f"{program} gave neither a token nor a certificate.", _TRY_KUBECTL)
    return status
