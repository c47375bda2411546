"""Finds the entities in a sentence's tags, and scores them."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from ipukeras.applications.bert.data.tagged import IGNORED, TaggedRows


def entities(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """Lists each entity's type, start and end, by CoNLL's rule. A tag without a prefix is one."""
    found: list[tuple[str, int, int]] = []
    is_open = False
    for at, tag in enumerate(tags):
        prefix, kind = (tag[0], tag[2:]) if tag[1:2] == "-" and tag[0] in "BIESLU" else ("S", tag)
        if is_open and prefix in "IEL" and found[-1][0] == kind:
            found[-1] = (kind, found[-1][1], at + 1)
        elif tag != "O":
            found.append((kind, at, at + 1))
        is_open = prefix in "BI"
    return found


def tags_of(data: TaggedRows, logits: Iterable[Any], names: Sequence[str]) -> list[list[str]]:
    """Returns each sentence's tags, from each row's logits."""
    tags: list[list[str]] = [[] for _ in data.sentences.words]
    for index, row in enumerate(logits):
        tags[data.pieces[index][0]] += [names[n] for n in row[data.first_tokens(index)].argmax(-1)]
    return tags


class EntityScores(Metric):
    """An entity counts only if its type and both its ends are right."""

    higher_is_better = True
    validation_only = True
    counts: Tensor

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__()
        self.names = list(names)
        self.add_state("counts", torch.zeros(3, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, logits: Tensor, targets: Tensor) -> None:
        for guessed, given in zip(logits.argmax(-1).cpu(), targets.cpu(), strict=True):
            found, true = (
                set(entities([self.names[n] for n in row[given != IGNORED].tolist()]))
                for row in (guessed, given)
            )
            self.counts += self.counts.new_tensor([len(found & true), len(found), len(true)])

    def compute(self) -> dict[str, Tensor]:
        hits, found, true = self.counts.double()
        return {
            "precision": hits / found.clamp(min=1),
            "recall": hits / true.clamp(min=1),
            "f1": 2 * hits / (found + true).clamp(min=1),
        }
