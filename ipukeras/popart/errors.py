"""This module holds PopART's exception, and the checks that several of its classes make."""

import difflib
import numbers
from typing import Any


class popart_exception(RuntimeError):
    """It reports a mistake in a graph, an option or the data given to a session."""


def positive_count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise popart_exception(f"{name}={value!r} must be a whole number, 1 or more.")
    return int(value)


def did_you_mean(name: Any, known: Any) -> str:
    """Ends a message with the nearest known names."""
    known = list(known)
    nearest = difflib.get_close_matches(str(name), known, n=3)
    if nearest:
        return f"Did you mean {' or '.join(map(repr, nearest))}?"
    return f"Known names: {', '.join(map(repr, known[:8]))}{', ...' if len(known) > 8 else '.'}"
