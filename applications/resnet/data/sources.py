"""Labelled pictures, wherever they are kept."""

from __future__ import annotations

import dataclasses
import hashlib
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}


@dataclasses.dataclass
class Split:
    """Files, or an array of shape (rows, height, width[, 3]), and the name of each row's class."""

    pictures: Sequence[Path] | np.ndarray
    labels: list[str]
    place: str


class Source:
    """A data set with named splits. Nothing is decoded until a split is asked for."""

    name: str
    """As it appears in the names of checkpoints."""
    location: Path
    splits: tuple[str, ...]
    """Those of train, val and test that it has of its own."""

    def class_names(self) -> list[str]:
        """The training classes, in the order of the network's outputs."""
        raise NotImplementedError

    def read(self, split: str, validation_fraction: float) -> Split:
        """`split` is train, val, test or all; `validation_fraction` applies if there is no val."""
        raise NotImplementedError

    @property
    def evaluation_split(self) -> str:
        return next((split for split in ("val", "test") if split in self.splits), "all")


def split_named(name: str) -> str | None:
    return next((split for split, names in SPLIT_NAMES.items() if name.lower() in names), None)


def split_part(split: str) -> str:
    """train, val, test or all, from any of their spellings."""
    if part := "all" if split == "all" else split_named(split):
        return part
    raise ValueError(f"split={split!r} is not known; choose train, val, test or all.")


def clean_name(name: str) -> str:
    """One spelling of a name that macOS and other systems store differently."""
    return unicodedata.normalize("NFC", name)


def held_out(files: Sequence[Path], fraction: float) -> set[Path]:
    """The validation part of one class. It depends on the files' names and on no seed."""
    count = min(max(round(len(files) * fraction), 1), len(files) - 1) if fraction else 0

    def rank(file: Path) -> bytes:
        return hashlib.sha256(clean_name(file.stem).encode(errors="replace")).digest()

    return set(sorted(files, key=rank)[:count])
