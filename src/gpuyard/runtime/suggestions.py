"""Suggestions for a name that the user may have mistyped."""

import difflib
from collections.abc import Iterable

# Comparing takes quadratic time, and the name is the user's input.
_LONGEST_NAME = 100


def closest(name: str, known: Iterable[str], *, limit: int = 1, cutoff: float = 0.6) -> list[str]:
    """Up to `limit` of the known names, most similar first, ignoring case, `-` and `_`.

    `cutoff` is the least similarity that counts: 0 accepts any name, and 1 only the same name.
    """
    spellings: dict[str, list[str]] = {}
    for each in dict.fromkeys(known):
        spellings.setdefault(_folded(each), []).append(each)
    matches = difflib.get_close_matches(_folded(name[:_LONGEST_NAME]), spellings, limit, cutoff)
    return [each for match in matches for each in spellings[match]][:limit]


def did_you_mean(name: str, known: Iterable[str], *, limit: int = 1, cutoff: float = 0.6) -> str:
    """The sentence "Did you mean a or b?", or "" if no known name is close."""
    matches = closest(name, known, limit=limit, cutoff=cutoff)
    return f"Did you mean {' or '.join(matches)}?" if matches else ""


def _folded(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")
