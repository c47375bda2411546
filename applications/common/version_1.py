"""Repeats the splits of format version 1, whose runs and models stored no held-out keys."""

import hashlib
import math
import random
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path

import numpy as np


def held_pictures(files: Sequence[Path], fraction: float) -> set[Path]:
    """Chooses among the files of one class."""

    def rank(file: Path) -> bytes:
        name = unicodedata.normalize("NFC", file.stem)
        return hashlib.sha256(name.encode(errors="replace")).digest()

    count = min(max(round(len(files) * fraction), 1), len(files) - 1)
    return set(sorted(files, key=rank)[:count])


def held_scenes(count: int, fraction: float) -> set[int]:
    return set(random.Random(0).sample(range(count), min(count, math.ceil(fraction * count))))


def held_texts(labels: Sequence[str], fraction: float) -> set[int]:
    rng, rows_of = np.random.default_rng(0), defaultdict(list)
    for row in rng.permutation(len(labels)).tolist():
        rows_of[labels[row]].append(row)
    ranked = sorted(
        ((rank + 0.5) / len(rows), rng.random(), row)
        for rows in rows_of.values()
        for rank, row in enumerate(rows[:-1])
    )
    return {row for _, _, row in ranked[: max(1, round(fraction * len(labels)))]}


def held_questions(titles: Sequence[str], contexts: Sequence[str], fraction: float) -> set[int]:
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for row, name in enumerate(titles if len(set(titles)) * fraction >= 1 else contexts):
        groups[name].append(row)
    shuffled, wanted = list(groups.values()), max(1, round(fraction * len(titles)))
    np.random.default_rng(0).shuffle(shuffled)
    held = shuffled.pop()
    while len(shuffled) > 1 and len(held) + len(shuffled[-1]) / 2 < wanted:
        held += shuffled.pop()
    return set(held)


def divided_documents(
    documents: Sequence[Sequence[str]], fraction: float
) -> tuple[list[Sequence[str]], list[Sequence[str]]]:
    total = sum(map(len, documents))
    wanted, kept, held = min(max(1, round(fraction * total)), total - 1), list(documents), []
    for index in np.random.default_rng(0).permutation(len(kept)).tolist():
        if wanted:
            held.append(kept[index][-wanted:])
            kept[index] = kept[index][:-wanted]
            wanted -= len(held[-1])
    return [document for document in kept if document], held
