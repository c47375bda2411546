"""Reads labels and lists of classes, however they are written."""

import numbers
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any


def parse_classes(
    classes: Any, clean: Callable[[str], str] = str, fewest: int = 2
) -> tuple[int, list[str] | None]:
    """Returns the count that a `classes` argument gives, and its names if it has any."""
    if isinstance(classes, numbers.Integral) and not isinstance(classes, bool):
        count, names = int(classes), None
    elif isinstance(classes, Iterable) and not isinstance(classes, str):
        names = [clean(str(name)) for name in classes]
        count = len(names)
    else:
        raise ValueError(f"classes={classes!r} is neither a count nor a list of names.")
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise ValueError(f"classes has a name twice, {repeated[0]!r}; make them all different.")
    if count < fewest:
        needed = "one" if fewest == 1 else "two"
        raise ValueError(f"classes={names or count} gives {count} classes; give {needed} or more.")
    return count, names


def named_classes(id2label: Mapping[Any, Any]) -> list[str]:
    """Lists the names in Transformers' `id2label`, or none if they are its stand-ins, LABEL_0..."""
    names = [str(id2label[index]) for index in sorted(id2label, key=int)]
    return [] if all(name.startswith("LABEL_") for name in names) else names


def label_name(label: Any) -> str:
    """Undoes what spreadsheets do to a label: 1.0 or 1E+00 for 1, TRUE, and split accents."""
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
    """Refuses two labels that differ only in case, width or outer punctuation."""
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
