"""Writes GpuPolicies and other objects as YAML that people can edit and kubectl reads back."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import yaml

from gpuyard.api.policy import PolicySpec
from gpuyard.config.policies import HEAD

# PyYAML leaves `y` and `1e3` bare, which kubectl reads as a boolean and a number.
_NEEDS_QUOTES = re.compile(r"[ynYN]|[-+.0-9][-+._0-9a-fA-FoxX]*")


def to_yaml(policies: Mapping[str, PolicySpec]) -> str:
    """Returns a YAML document for each policy, given the specs by name."""
    objects = [
        {**HEAD, "metadata": {"name": name}, "spec": _plain(spec)}
        for name, spec in policies.items()
    ]
    return dump(objects)


def dump(documents: Iterable[object]) -> str:
    """The documents as YAML, with every string quoted that kubectl would read as another type."""
    return yaml.dump_all(list(documents), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _plain(spec: PolicySpec) -> dict[str, Any]:
    """Returns a spec as a dict without its defaults.

    The MIG strategy is always written, because NVIDIA's operator and plugin have other defaults.
    """
    plain: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(spec))
    plain["mig"] = {"strategy": spec.mig.strategy, **plain.get("mig", {})}
    plain["driver"] = {key: each for key, each in plain.get("driver", {}).items() if each != {}}
    return {key: each for key, each in plain.items() if each != {}}


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = '"' if _NEEDS_QUOTES.fullmatch(text) or not text.isprintable() else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)
