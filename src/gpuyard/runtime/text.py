"""Helpers for wording messages."""

from collections.abc import Sequence


def join_truncated(words: Sequence[str], most: int = 5) -> str:
    """Joins the first `most` words with commas, and adds "and N more" for any others."""
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest
