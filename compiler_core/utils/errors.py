"""Errors that callers tell apart, and help with wording them."""

import difflib
import math
from collections.abc import Iterable
from typing import Any


class CompileError(RuntimeError):
    """The step cannot be captured or compiled. It can still run eagerly."""


class Unreadable(CompileError):
    """What the user's Python depends on cannot be known, so no trace of it can be trusted."""


class FirstStepDiffers(CompileError):
    """The module sets itself up in its first pass. After an eager one, a capture may succeed."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """The nearest known name as a question, or else the first few of them."""
    names = sorted(known)
    if nearest := difflib.get_close_matches(name.lower(), names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    shown = ", ".join(map(repr, names[:30]))
    return f"Choose from {shown}{', ...' if len(names) > 30 else '.'}"


def require_one_of(argument: str, value: object, known: Iterable[str]) -> None:
    names = list(known)
    if value not in names:
        raise ValueError(f"{argument}={value!r} is not known. {suggestion(str(value), names)}")


def as_number(argument: Any) -> Any:
    """Returns the number in a tensor or an array of one, and any other argument as it is."""
    is_scalar = hasattr(argument, "item") and math.prod(getattr(argument, "shape", (0,))) == 1
    return argument.item() if is_scalar else argument


def require_count(argument: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:  # type: ignore[operator]
        raise ValueError(f"{argument}={value!r} must be a whole number of at least {least}.")
