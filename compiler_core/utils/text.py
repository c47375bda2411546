"""Users' text files."""

from collections.abc import Sequence

_USUAL_ENCODINGS = ("utf_8", "utf_16", "cp1252")


def decode_text(data: bytes, encoding: str | None = None) -> str | None:
    """The text without its byte-order mark, or None if `data` is not text in that encoding."""
    import charset_normalizer

    encodings: Sequence[str] = [encoding] if encoding else _USUAL_ENCODINGS
    best = charset_normalizer.from_bytes(data, cp_isolation=list(encodings)).best()
    return None if best is None else str(best)
