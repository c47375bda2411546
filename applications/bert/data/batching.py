"""Makes batches of rows of about one length, so that little of a batch is padding."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from ipukeras.applications.bert.data.tokens import Tokens
from ipukeras.compiler_core import MOST_SHAPES, require_count

# Rows are sorted within pools of this many batches: tight lengths, yet new batches every epoch.
POOL_BATCHES = 50
IGNORED = -100  # the target of a position that takes no part in the loss


@dataclass(frozen=True)
class RowFormat:
    tokens: Tokens
    max_length: int
    pad_to_multiple_of: int | None = None  # None leaves it to `with_few_widths`

    def __post_init__(self) -> None:
        if self.pad_to_multiple_of is not None:
            require_count("pad_to_multiple_of", self.pad_to_multiple_of)

    def width(self, length: int) -> int:
        step = self.pad_to_multiple_of or 1
        return min(-(-length // step) * step, self.max_length)

    def stack(self, rows: Sequence[Mapping[str, np.ndarray]]) -> dict[str, torch.Tensor]:
        width = self.width(max(len(row["input_ids"]) for row in rows))
        fills = {"input_ids": self.tokens.pad_id}
        return {
            name: padded([row[name] for row in rows], width, fills.get(name, 0)) for name in rows[0]
        }


def padded(rows: Sequence[np.ndarray], width: int, fill: int) -> torch.Tensor:
    batch = np.full((len(rows), width), fill, np.int64)
    for target, row in zip(batch, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(batch)


class TokenRows(torch.utils.data.Dataset):
    """`fit` and `evaluate` batch this data set by the lengths of its rows."""

    format: RowFormat
    lengths: np.ndarray

    def __len__(self) -> int:
        return len(self.lengths)

    def collate(self, rows: Sequence[Any]) -> Any:
        raise NotImplementedError

    def with_few_widths(self) -> Self:
        """Returns the same rows, padded so that nearly all batches have one of a few widths."""
        if self.format.pad_to_multiple_of is not None:
            return self
        step = 8 * math.ceil(np.quantile(self.lengths, 0.99) / MOST_SHAPES / 8)
        rows = copy.copy(self)
        rows.format = replace(self.format, pad_to_multiple_of=step)
        return rows

    def group_rows(
        self, order: np.ndarray, batch_size: int, rng: np.random.Generator
    ) -> list[list[int]]:
        """Makes shuffled, full batches of similar lengths, and a last one of any other rows."""
        order = np.asarray(order)
        full = len(order) // batch_size
        batches: list[list[int]] = []
        if full:
            unsorted = order[: full * batch_size].reshape(full, batch_size)
            for part in np.array_split(unsorted, -(-full // POOL_BATCHES)):
                pool = part.ravel()
                pool = pool[np.argsort(self.lengths[pool], kind="stable")]
                batches += pool.reshape(-1, batch_size).tolist()
            rng.shuffle(batches)
        rest = order[full * batch_size :].tolist()
        return [*batches, rest] if rest else batches
