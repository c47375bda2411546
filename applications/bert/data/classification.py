"""Turns texts and pairs of texts into rows for a classifier."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ipukeras.applications.bert.data.batching import RowFormat, TokenRows
from ipukeras.applications.bert.data.texts import Texts


class TextRows(TokenRows):
    """Batches are `(inputs, targets)`, or `inputs` alone for texts without labels."""

    def __init__(
        self, texts: Texts, classes: Sequence[str], format: RowFormat, by_number: bool = True
    ) -> None:
        self.format = format
        self.texts, self.labels, self._classes = texts, texts.labels, len(classes)
        if texts.labels is not None and texts.task != "regression":
            self.labels = texts.class_indices(classes, by_number)
        pairs = isinstance(texts.texts[0], tuple)
        columns: Any = zip(*texts.texts, strict=True) if pairs else [texts.texts]
        specials = format.tokens.special_count(pairs)
        room = format.max_length - specials
        ids = [format.tokens.first_ids(column, room) for column in columns]
        whole = list(zip(*ids, strict=True))
        if too_long := sum(sum(map(len, segments)) > room for segments in whole):
            warnings.warn(
                f"{too_long} of {len(whole)} texts are cut short at max_length="
                f"{format.max_length} tokens (--max-length).",
                stacklevel=3,
            )
        self._segments = [_truncated(segments, room) for segments in whole]
        self.lengths = np.array([sum(map(len, row)) + specials for row in self._segments])

    def __getitem__(self, index: int) -> Any:
        inputs = self.format.tokens.row(*self._segments[index])
        return inputs if self.labels is None else (inputs, self.labels[index])

    def collate(self, rows: Sequence[Any]) -> Any:
        if self.labels is None:
            return self.format.stack(rows)
        inputs, labels = zip(*rows, strict=True)
        if self.texts.task != "multi-label":
            return self.format.stack(inputs), torch.tensor(labels)
        marks = torch.zeros(len(rows), self._classes)
        for row, given in zip(marks, labels, strict=True):
            row[given] = 1
        return self.format.stack(inputs), marks


def _truncated(segments: tuple[np.ndarray, ...], room: int) -> tuple[np.ndarray, ...]:
    """Cuts the texts of a row to `room` tokens. Of a pair, the longer text is cut first."""
    if len(segments) == 1:
        return (segments[0][:room],)
    first, second = segments
    first = first[: max(room - len(second), (room + (len(first) > len(second))) // 2)]
    return first, second[: room - len(first)]
