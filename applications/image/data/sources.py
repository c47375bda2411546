"""Defines a source of labelled pictures, wherever they are kept."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ipukeras.applications.common import splits


@dataclasses.dataclass
class Split:
    """Holds files, or an array of shape (rows, height, width[, 3]), and each row's class name."""

    pictures: Sequence[Path] | np.ndarray
    labels: list[str]
    place: str


@dataclasses.dataclass
class Holdout:
    fraction: float
    record: splits.Record = dataclasses.field(default_factory=splits.Record)


class Source:
    """Stands for a data set with named splits. Nothing is decoded until a split is asked for."""

    name: str
    """As it appears in the names of checkpoints."""
    location: Path
    splits: tuple[str, ...]
    """Those of train, val and test that it has of its own."""

    def class_names(self) -> list[str]:
        """Lists the training classes, in the order of the network's outputs."""
        raise NotImplementedError

    def read(self, split: str, holdout: Holdout) -> Split:
        """Reads train, val, test or all. `holdout` applies if there is no val or test."""
        raise NotImplementedError

    @property
    def evaluation_split(self) -> str:
        return next((split for split in ("val", "test") if split in self.splits), "all")


def split_named(name: str) -> str | None:
    """Returns train, val or test if `name` stands for one of them."""
    return None if (split := splits.split_named(name)) == "trainval" else split


def split_part(split: str) -> str:
    """Returns train, val, test or all, from any of their spellings."""
    if part := "all" if split == "all" else split_named(split):
        return part
    raise ValueError(f"split={split!r} is not known; choose train, val, test or all.")
