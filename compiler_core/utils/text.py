"""Users' text: from their files, and into messages."""

import contextlib
import re
from collections.abc import Iterable
from typing import Any

_USUAL_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_UNMARKED = ["utf_16_le", "utf_16_be"]  # almost any bytes pass as these, so they need a zero byte
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def decode_text(data: bytes, encoding: str | None = None) -> str | None:
    """The text without its byte-order mark, or None if `data` is not text in that encoding."""
    if not encoding and 0 not in data:  # by statistics, some valid UTF-8 would pass as Windows-1252
        with contextlib.suppress(UnicodeDecodeError):
            return data.decode("utf-8-sig")
    import charset_normalizer

    encodings = [encoding] if encoding else _USUAL_ENCODINGS + _UNMARKED * (0 in data)
    best = charset_normalizer.from_bytes(data, cp_isolation=encodings).best()
    return None if best is None else str(best)


def printable(value: object) -> str:
    """One line for a terminal, with tabs, line breaks and escape characters spelt out."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], str(value))


def listed(names: Iterable[Any], most: int = 8) -> str:
    """The first few, quoted and cut short, for a message."""
    names = list(names)
    shown = [
        repr(name if len(str(name)) <= 60 else f"{str(name)[:57]}...") for name in names[:most]
    ]
    return ", ".join(shown) + (f" and {len(names) - most} more" if names[most:] else "")
