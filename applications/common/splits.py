"""The names of a data set's parts, and the choice of rows to hold out where it has none."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

# Stored with a run. `version_1.py` has the splits that the runs of version 1 go on with.
VERSION = 2
_NAME = re.compile(
    r"(?:(?P<trainval>trainval)|(?P<train>train(?:ing)?)|(?P<val>val(?:id|idation)?|dev)"
    r"|(?P<test>test(?:ing)?))[-_ ]?(?:\d*|set)"
)
_SAMPLED_BYTES = 2**16


def split_named(name: str) -> str | None:
    """The split that a name such as "Training", "dev" or "val2017" stands for."""
    found = _NAME.fullmatch(name.lower())
    return found and found.lastgroup


def _hashed(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:7])


def text_key(*texts: str) -> int:
    """Equal for texts that differ only in case and spacing."""
    return _hashed(ascii([text.casefold().split() for text in texts]).encode())


def file_key(file: str | os.PathLike[str]) -> int:
    """Equal for copies of a file, whatever their names."""
    if not os.path.isfile(file):  # reported where it is read
        return 0
    with open(file, "rb") as stream:
        return _hashed(b"%d" % os.path.getsize(file) + stream.read(_SAMPLED_BYTES))


def digest(contents: Iterable[Any]) -> str:
    """Of plain values, to tell whether a run's data has changed."""
    total = hashlib.sha256()
    for item in contents:
        total.update(ascii(item).encode())
    return total.hexdigest()[:16]


def held_out(
    keys: Sequence[int], fraction: float, classes: Sequence[Hashable] | None = None, seed: int = 0
) -> list[bool]:
    """Whether each row is held out. That follows from its key, so about `fraction` of them are.

    So copies stay on one side, and a new row moves no other. Only a class that would have no
    training row, or data that would have no held-out row, moves one key across.
    """
    if not 0 < fraction < 1:
        raise ValueError(f"The fraction to hold out is {fraction}; give one between 0 and 1.")
    ranks = {key: _hashed(b"%d %d" % (seed, key)) / 2**56 for key in keys}
    keys_of = defaultdict(list)
    for key, name in zip(keys, classes or [None] * len(keys), strict=True):
        keys_of[name].append(key)
    kept = {max(group, key=ranks.__getitem__) for group in keys_of.values()}
    free = sorted(ranks.keys() - kept, key=ranks.__getitem__)
    held = {key for key in free if ranks[key] < fraction} or set(free[:1])
    return [key in held for key in keys]
