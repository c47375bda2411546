"""Recognises the names of a data set's splits, and chooses rows to hold out where it has none."""

import dataclasses
import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

# A run stores the keys that it held out, so the ways of making keys must never change. Runs from
# before that stored none: those of version 1 need `version_1.py`, and those of version 2 `_choose`.
VERSION = 2
_NAME = re.compile(
    r"(?:(?P<trainval>trainval)|(?P<train>train(?:ing)?)|(?P<val>val(?:id|idation)?|dev)"
    r"|(?P<test>test(?:ing)?))[-_ ]?(?:\d*|set)"
)
_SAMPLED_BYTES = 2**16


def split_named(name: str) -> str | None:
    """Returns the split that a name such as "Training", "dev" or "val2017" stands for."""
    found = _NAME.fullmatch(name.lower())
    return found and found.lastgroup


def _hashed(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:7])


def text_key(*texts: str) -> int:
    """Returns a hash that is equal for texts that differ only in case and spacing."""
    return _hashed(ascii([text.casefold().split() for text in texts]).encode())


def file_key(file: str | os.PathLike[str]) -> int:
    """Returns a hash that is equal for copies of a file, whatever their names."""
    if not os.path.isfile(file):  # reported where it is read
        return 0
    with open(file, "rb") as stream:
        return _hashed(b"%d" % os.path.getsize(file) + stream.read(_SAMPLED_BYTES))


def digest(contents: Iterable[Any]) -> str:
    """Hashes plain values, to tell whether a run's data has changed."""
    total = hashlib.sha256()
    for item in contents:
        total.update(ascii(item).encode())
    return total.hexdigest()[:16]


@dataclasses.dataclass
class Record:
    """Says which rows a run held out. It holds only hashes, so a model's file may store it."""

    split_version: int = VERSION
    held_out_keys: list[int] = dataclasses.field(default_factory=list)
    # The digest of the rows and the fraction that those keys were chosen for.
    held_out_from: str | None = None

    @classmethod
    def stored_in(cls, stored: Mapping[str, Any]) -> "Record":
        """Reads the record in a run.json, or in a model's configuration."""
        keys = list(map(int, stored.get("held_out_keys", ())))
        return cls(stored.get("split_version", 1), keys, stored.get("held_out_from"))


def held_out(
    keys: Sequence[int],
    fraction: float,
    classes: Sequence[str] | None = None,
    seed: int = 0,
    record: Record | None = None,
) -> list[bool]:
    """Says of each row whether it is held out, as about `fraction` of them are.

    A `record` of these same rows decides it. Any other is overwritten with the new choice.
    """
    if not 0 < fraction < 1:
        raise ValueError(f"The fraction to hold out is {fraction}; give one between 0 and 1.")
    rows = list(zip(keys, classes or [""] * len(keys), strict=True))
    record, request = record or Record(), digest([float(fraction), seed, *sorted(rows)])
    if record.held_out_from != request:
        record.held_out_keys, record.held_out_from = _choose(rows, fraction, seed), request
    held = set(record.held_out_keys)
    return [key in held for key in keys]


def _choose(rows: Sequence[tuple[int, str]], fraction: float, seed: int) -> list[int]:
    """Chooses by each key alone, so that copies stay on one side and a new row moves no other.

    Only a class that would have no training row, or data that would have no held-out row, moves
    one key across.
    """
    ranks = {key: _hashed(b"%d %d" % (seed, key)) / 2**56 for key, _ in rows}
    keys_of = defaultdict(list)
    for key, class_name in rows:
        keys_of[class_name].append(key)
    kept = {max(group, key=ranks.__getitem__) for group in keys_of.values()}
    free = sorted(ranks.keys() - kept, key=ranks.__getitem__)
    return [key for key in free if ranks[key] < fraction] or free[:1]
