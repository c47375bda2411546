"""Reads labels and lists of classes, and decides for every reader which names are one class.

Spacing and Unicode form never count (`clean_name`). Two other spellings in one split are refused
(`check_spelling`), and either finds the model's class (`class_finder`).
"""

import functools
import numbers
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any


def clean_name(written: str) -> str:
    """Gives names that look the same one spelling."""
    return " ".join(unicodedata.normalize("NFC", re.sub("[\0\u200b\ufeff]", "", written)).split())


def parse_classes(
    classes: Any, clean: Callable[[str], str] = clean_name, fewest: int = 2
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
    """Undoes what spreadsheets do to a label: 1.0 or 1E+00 for 1, and TRUE for true."""
    name = clean_name(str(label))
    if name.lower() in ("true", "false"):
        return name.lower()
    if whole := re.fullmatch(r"(-?\d+)([.,]0+)?", name):
        return unicodedata.normalize("NFKC", whole[1])
    if re.fullmatch(r"-?\d([.,]\d+)?[eE]\+[01]?\d", name):
        value = float(name.replace(",", "."))
        return str(int(value)) if value.is_integer() else name
    return name


def _plain(name: str) -> str:
    name = clean_name(unicodedata.normalize("NFKC", name))
    return name.strip(".,;:!?\"' ") or name


def class_key(name: str) -> str:
    """Returns what the spellings of a class have in common."""
    plain = _plain(name)
    # Single letters may well be classes in both cases.
    return plain.casefold() if plain[1:] else plain


def check_spelling(names: Iterable[str], places: Iterable[object]) -> None:
    """Refuses two names of one split that differ only in case, width or outer punctuation."""
    first_places: dict[str, object] = {}
    for name, where in zip(names, places, strict=False):
        first_places.setdefault(name, where)
    spellings: dict[str, str] = {}
    for name, where in first_places.items():
        if (other := spellings.setdefault(class_key(name), name)) != name:
            raise ValueError(
                f"{where}: the labels {name!r} and {other!r} differ only in case, width or "
                "punctuation. Spell a class in one way, or give two classes different names."
            )


def class_finder(classes: Sequence[str]) -> Callable[[str], int | None]:
    """Returns a function that gives a name's place in `classes`, or None if there is not just one.

    The same spelling comes first, since a model may have both "Cardigan" and "cardigan".
    """
    exact, loose = defaultdict(list), defaultdict(list)
    for number, known in enumerate(classes):
        exact[clean_name(known)].append(number)
        loose[_plain(known).casefold()].append(number)

    @functools.cache
    def find(name: str) -> int | None:
        found = exact[clean_name(name)] or loose[_plain(name).casefold()]
        return found[0] if len(found) == 1 else None

    return find


def order_in(known: Sequence[str], names: Sequence[str]) -> list[int] | None:
    """Returns each name's place in `known` if both lists have the same classes, and else None."""
    places = [place for place in map(class_finder(known), names) if place is not None]
    return places if names and len(set(places)) == len(names) == len(known) else None
