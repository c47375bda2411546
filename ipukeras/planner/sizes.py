"""Counts of bytes, as people write and read them."""

import math
import numbers
import re
from fractions import Fraction
from typing import Any

_PREFIXES = ("", "k", "m", "g", "t")
_SIZE = re.compile(r"(\d{1,18}(?:\.\d{0,18})?|\.\d{1,18})\s*(?:([kmgt])(i?)b|b|bytes)?", re.ASCII)
_MOST_LETTERS = 64


def parse_memory_limit(value: Any) -> int | None:
    """Bytes, from a number or from text such as "897MiB" or "1.5 GB"."""
    if value is None:
        return None
    size = 0
    if isinstance(value, str) and len(value) <= _MOST_LETTERS:
        if match := _SIZE.fullmatch(" ".join(value.lower().split())):
            number, prefix, binary = match.groups()
            size = int(
                Fraction(number) * (1024 if binary else 1000) ** _PREFIXES.index(prefix or "")
            )
    elif isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value):
        size = int(float(value))
    if size < 1:
        raise ValueError(
            f"memory_limit={repr(value)[:_MOST_LETTERS]} must be a positive number of bytes, or "
            "text such as '897MiB' or '1.5GB'. The units are B, kB, MB, GB and TB, which go by "
            "1000, and KiB, MiB, GiB and TiB, which go by 1024."
        )
    return size


def readable(size: int, rounds_up: bool = False) -> str:
    """With `rounds_up`, the text parses to at least `size`."""
    for unit, name in ((2**40, "TiB"), (2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if size >= unit:
            digits = 2 if unit > 2**20 else 1
            steps = Fraction(size * 10**digits, unit)
            whole = math.ceil(steps) if rounds_up else round(steps)
            return f"{whole / 10**digits:.{digits}f} {name}"
    return f"{size} B"
