"""The few blocking requests that the sandbox makes of its own API server."""

import http.client
import json
import ssl
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from typing import Any

from gpuyard.errors import GpuyardError
from gpuyard.sandbox.cluster.state import State

_WATCH_SECONDS = 300


class Conflict(GpuyardError):
    """Somebody else has written or made the object first."""


class Api:
    def __init__(self, state: State) -> None:
        self._state = state
        self._port = state.record().port

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        pki = self._state.pki
        context = ssl.create_default_context(cafile=pki / "ca.crt")
        context.load_cert_chain(pki / "admin.crt", pki / "admin.key")
        return context

    def get(self, path: str) -> Any:
        """The JSON or text at `path`, or None while there is none. Fails if the sandbox ended."""
        try:
            return self.send("GET", path)
        except GpuyardError:
            self._state.first_process()
            return None

    def items(self, path: str) -> list[Any]:
        return list((self.get(path) or {}).get("items", ()))

    def send(self, method: str, path: str, body: object = None) -> Any:
        media = "application/merge-patch+json" if method == "PATCH" else "application/json"
        content = None if body is None else json.dumps(body)
        with self._connect(timeout=30) as server:
            server.request(method, path, content, {"Content-Type": media})
            response = server.getresponse()
            text = response.read().decode(errors="replace")
        is_json = response.getheader("Content-Type") == "application/json"
        answer: Any = json.loads(text) if is_json else text
        if response.status >= 400:
            cause = answer.get("message") if is_json else text
            refusal = Conflict if response.status == 409 else GpuyardError
            raise refusal(f"The API server refused {method} {path}: {cause}")
        return answer

    def wait_for_change(self, collection: str, version: str) -> None:
        """Returns once an object there has changed since that version, or after some minutes."""
        query = f"watch=true&resourceVersion={version}&timeoutSeconds={_WATCH_SECONDS}"
        with self._connect(timeout=_WATCH_SECONDS + 30) as server:
            server.request("GET", f"{collection}?{query}")
            server.getresponse().readline()

    @contextmanager
    def _connect(self, timeout: float) -> Iterator[http.client.HTTPSConnection]:
        try:
            server = http.client.HTTPSConnection(
                "127.0.0.1", self._port, timeout=timeout, context=self._tls
            )
            with closing(server):
                yield server
        except (OSError, http.client.HTTPException) as error:
            raise GpuyardError(
                f"The API server of sandbox {self._state.name} does not answer: {error}.",
                f"See the logs in {self._state.logs}.",
            ) from error


def is_ready(resource: Any) -> bool:
    conditions = resource.get("status", {}).get("conditions", ())
    return any(each["type"] == "Ready" and each["status"] == "True" for each in conditions)
