"""Helps with messages."""

from collections.abc import Sequence


def join_truncated(words: Sequence[str], most: int = 5) -> str:
    """A list for a sentence, however long it is."""
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest
