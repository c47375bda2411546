"""Labels as people write them."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any


def label_name(label: Any) -> str:
    """One spelling for what spreadsheets rewrite: 1.0 or 1E+00 for 1, TRUE, split accents."""
    name = unicodedata.normalize("NFC", str(label)).strip()
    if name.lower() in ("true", "false"):
        return name.lower()
    if whole := re.fullmatch(r"(-?\d+)([.,]0+)?", name):
        return unicodedata.normalize("NFKC", whole[1])
    if re.fullmatch(r"-?\d([.,]\d+)?[eE]\+[01]?\d", name):
        value = float(name.replace(",", "."))
        return str(int(value)) if value.is_integer() else name
    return name


def check_spelling(names: Sequence[str], places: Sequence[str]) -> None:
    """Refuses two labels that are surely one class."""
    spellings: dict[str, str] = {}
    for name, where in zip(names, places, strict=True):
        plain = unicodedata.normalize("NFKC", name).strip(".,;:!?\"' ") or name
        # Single letters may well be classes in both cases.
        folded = " ".join(plain.casefold().split()) if plain[1:] else plain
        if spellings.setdefault(folded, name) != name:
            raise ValueError(
                f"{where}: the labels {name!r} and {spellings[folded]!r} differ only in case, "
                "width or punctuation. Spell a class in one way, or give two classes different "
                "names."
            )
