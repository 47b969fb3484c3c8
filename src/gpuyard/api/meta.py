"""What every resource has in common."""

import time
from collections.abc import Iterable
from typing import Annotated, Literal, Protocol, TypeVar

import msgspec


def doc(text: str) -> msgspec.Meta:
    """A field's description, as `kubectl explain` shows it."""
    return msgspec.Meta(description=text)


class Model(msgspec.Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True):
    """Base of the resources' types: snake_case in Python, camelCase on the wire."""


class Condition(Model, frozen=True, kw_only=True):
    """One aspect of an object's state, in Kubernetes' standard form."""

    type: str
    status: Literal["True", "False", "Unknown"]
    reason: Annotated[str, doc("The cause, as one CamelCase word.")]
    message: Annotated[str, doc("The cause and the next step, for people.")] = ""
    last_transition_time: str = ""
    observed_generation: int = 0


def condition(type: str, holds: bool, reason: str, message: str = "") -> Condition:
    return Condition(type=type, status="True" if holds else "False", reason=reason, message=message)


class _Typed(Protocol):
    @property
    def type(self) -> str: ...


C = TypeVar("C", bound=_Typed)


def find(conditions: Iterable[C], type: str) -> C | None:
    """Among our conditions or Kubernetes' own."""
    return next((each for each in conditions if each.type == type), None)


def timestamp(seconds: float | None = None) -> str:
    """That Unix time, or now, as Kubernetes writes times."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def stamped(
    new: Iterable[Condition], old: Iterable[Condition], now: str, generation: int
) -> tuple[Condition, ...]:
    """`new` with its times filled in. A time moves only when the status does."""
    since = {(each.type, each.status): each.last_transition_time for each in old}
    return tuple(
        msgspec.structs.replace(
            each,
            last_transition_time=since.get((each.type, each.status), now),
            observed_generation=generation,
        )
        for each in new
    )


Conditions = Annotated[
    tuple[Condition, ...],
    msgspec.Meta(
        extra_json_schema={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
    ),
]
