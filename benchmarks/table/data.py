"""Synthetic rows, and the workload that joins them to a module."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

Collate = Callable[[list[int]], Any]

TEXTS = 4096
PADDING = 0


@dataclasses.dataclass
class Workload:
    """`collate` makes a batch from row numbers: a pair, or a dict for a model of Transformers."""

    module: nn.Module
    batch_size: int
    collate: Collate
    loss: str | None = "crossentropy"  # None if the module computes its own
    most_predicted: int = 10**9  # batches in one call of `predict`, where the outputs are huge

    def loader(self, first: int, last: int, with_targets: bool = True) -> DataLoader[Any]:
        """Serves the batches from `first` up to `last`."""
        rows: Any = range(first * self.batch_size, last * self.batch_size)
        collate = self.collate if with_targets else lambda rows: inputs_of(self.collate(rows))
        return DataLoader(rows, self.batch_size, collate_fn=collate)


def inputs_of(batch: Any) -> Any:
    if isinstance(batch, dict):
        return {name: value for name, value in batch.items() if name != "labels"}
    return batch[0]


def rows_of(*columns: Any, names: tuple[str, ...] = ()) -> Collate:
    """Takes rows from tensors or dicts of them, and starts again after the last."""

    def take(column: Any, rows: Tensor) -> Any:
        if isinstance(column, dict):
            return {name: take(each, rows) for name, each in column.items()}
        return column[rows % len(column)]

    def collate(rows: list[int]) -> Any:
        numbers = torch.arange(rows[0], rows[-1] + 1)
        batch = tuple(take(column, numbers) for column in columns)
        return dict(zip(names, batch, strict=True)) if names else batch

    return collate


def classes(rows: int) -> Tensor:
    return torch.randint(10, (rows,))


def token_lists(words: int, median: int = 24, count: int = TEXTS) -> list[Tensor]:
    """Lengths are log-normal, as those of sentences are, and words follow Zipf's law."""
    lengths = (torch.randn(count) * 0.5 + math.log(median)).exp().clamp(4, 128).long()
    tokens = ((words - 5) ** torch.rand(int(lengths.sum()))).long() + 4
    return list(tokens.split(lengths.tolist()))


def texts(task: str, words: int) -> Collate:
    """Pads each batch to its longest row, as Transformers' collators do."""
    sources, summaries, labels = token_lists(words), token_lists(words, 12), classes(TEXTS)

    def collate(rows: list[int]) -> dict[str, Tensor]:
        rows = [row % TEXTS for row in rows]
        tokens = pad_sequence([sources[row] for row in rows], True, PADDING)
        batch = {"input_ids": tokens, "attention_mask": (tokens != PADDING).long()}
        if task == "classes":
            return batch | {"labels": labels[rows]}
        if task == "summaries":
            tokens = pad_sequence([summaries[row] for row in rows], True, PADDING)
            batch["decoder_input_ids"] = nn.functional.pad(tokens[:, :-1], (1, 0), value=PADDING)
        return batch | {"labels": tokens.masked_fill(tokens == PADDING, -100)}

    return collate
