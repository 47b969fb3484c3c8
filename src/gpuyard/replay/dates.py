"""Reads the dates in a trace with dateutil, and refuses those that have more than one reading."""

import re
from datetime import UTC, datetime
from functools import partial

from dateutil import parser

# dateutil takes whatever a date lacks from a default, so two defaults expose a missing part.
_DEFAULTS = datetime(2000, 1, 1, tzinfo=UTC), datetime(2004, 3, 3, tzinfo=UTC)
# POSIX and dateutil put GMT+1 west of Greenwich, and most other programs east.
_OFFSET_FROM_A_NAME = re.compile(r":[0-9]{2}[^:]*[A-Za-z][+-][0-9]")
_LONGEST_DATE = 100


def timestamp(text: str) -> float:
    """Returns the Unix time of a date, which is in UTC unless it has an offset.

    Raises ValueError for text that is no date, or that is ambiguous: 01/02/2026, a time with no
    day, or a zone's abbreviation.
    """
    if len(text) > _LONGEST_DATE or _OFFSET_FROM_A_NAME.search(text):
        raise ValueError(text)
    day_first = not text[:4].isdecimal()  # Nobody writes the year, then the day, then the month.
    read = partial(parser.parse, text, tzinfos=_utc_offset)
    try:
        first = read(default=_DEFAULTS[0]).timestamp()
        second = read(default=_DEFAULTS[1], dayfirst=day_first, yearfirst=True).timestamp()
    except ArithmeticError as error:
        raise ValueError(text) from error
    if first != second:
        raise ValueError(text)
    return float(first)


def _utc_offset(name: str | None, seconds: int | None) -> int:
    """Refuses an abbreviation with no offset, because several zones share names such as CST."""
    if name and seconds is None:
        raise ValueError(name)
    return seconds or 0
