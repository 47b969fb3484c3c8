"""Adds a context to a kubeconfig. As with `kubectl config`, the file loses its comments."""

import stat
from pathlib import Path
from typing import Any

from gpuyard.config import writing
from gpuyard.kube import kubeconfig
from gpuyard.kube.errors import KubeError
from gpuyard.runtime.files import write_atomically


class File:
    """The kubeconfig at `path`, or else the one that kubectl would write. It need not exist yet.

    Raises KubeError if the file is malformed.
    """

    def __init__(self, path: Path | None = None) -> None:
        self.path = path or kubeconfig.default_paths()[0]
        stored = kubeconfig.read(self.path) if self.path.exists() else {}
        self._config = stored or {"apiVersion": "v1", "kind": "Config"}

    def has(self, name: str, cluster: dict[str, Any], user: dict[str, Any]) -> bool:
        """Whether `use` would change nothing."""
        return self._with_context(name, cluster, user) == self._config

    def use(self, name: str, cluster: dict[str, Any], user: dict[str, Any]) -> None:
        """Adds or replaces the cluster, user and context of that name, and makes it current."""
        self._config = self._with_context(name, cluster, user)
        path = self.path.resolve()
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            mode = stat.S_IMODE(path.stat().st_mode) if path.exists() else 0o600
            write_atomically(path, writing.dump([self._config]).encode(), mode=mode, fsync=True)
        except OSError as error:
            raise KubeError(
                f"Cannot write the kubeconfig {self.path}: {error.strerror}.",
                "Pass --kubeconfig with another file.",
            ) from error

    def _with_context(
        self, name: str, cluster: dict[str, Any], user: dict[str, Any]
    ) -> dict[str, Any]:
        config = {**self._config, "current-context": name}
        context = {"cluster": name, "user": name}
        for section, settings in {"cluster": cluster, "context": context, "user": user}.items():
            entries = list(config.get(f"{section}s") or ())
            at = next((i for i, each in enumerate(entries) if each["name"] == name), len(entries))
            if section == "context" and entries[at:]:
                # Keep what the user has added to the context since, such as a namespace.
                settings = (entries[at].get(section) or {}) | settings
            entries[at : at + 1] = [{"name": name, section: settings}]
            config[f"{section}s"] = entries
        return config
