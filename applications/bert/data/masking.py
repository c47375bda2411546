"""Turns plain text into rows for pretraining: pairs of passages, with some tokens hidden."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ipukeras.applications.bert.data.batching import IGNORED, RowFormat, TokenRows, padded
from ipukeras.applications.bert.data.corpus import Corpus

IS_NEXT, IS_RANDOM = 0, 1
MASKED_FRACTION = 0.15
_TRIES_FOR_ANOTHER_DOCUMENT = 10


def masked_count(length: int) -> int:
    return max(1, round(MASKED_FRACTION * length))


class MaskedRows(TokenRows):
    """A row is filled with a document's consecutive sentences.

    Its masks, and whether its second passage is swapped for another, depend only on the seed, the
    epoch and the row. So they are new in each epoch of training, the same in each evaluation, and
    the same after resuming.
    """

    def __init__(self, corpus: Corpus, format: RowFormat, next_sentence: bool, seed: int) -> None:
        if format.tokens.mask_id is None:
            raise ValueError("Pretraining needs a tokenizer with a mask token; this one has none.")
        self.format, self.next_sentence, self.seed, self.epoch = format, next_sentence, seed, 0
        specials = format.tokens.special_count(pair=next_sentence)
        self._room = format.max_length - specials
        # Sentences of over half a row are cut, so that every full row has a place to be split.
        longest = self._room // 2
        sentences: list[np.ndarray] = []
        documents: list[int] = []
        encoded = format.tokens.encode([text for document in corpus.documents for text in document])
        for number, document in enumerate(corpus.documents):
            for _ in document:
                ids = np.array(next(encoded).ids, np.int32)
                sentences += [ids[i : i + longest] for i in range(0, len(ids), longest)]
            documents += [number] * (len(sentences) - len(documents))
        if not sentences:
            raise ValueError("The text for pretraining has no words.")
        self._ids = np.concatenate(sentences)
        self._starts = np.cumsum([0, *map(len, sentences)])
        self._documents = np.array(documents)
        self._rows = np.array(list(self._fill_rows()))
        self.lengths = np.diff(self._starts[self._rows]).ravel() + specials

    def _fill_rows(self) -> Iterator[tuple[int, int]]:
        first = 0
        while first < len(self._documents):
            stop = self._run_end(first, self._room)
            yield first, stop
            first = stop

    def _run_end(self, first: int, room: int) -> int:
        """Returns the end of the sentences from `first` that fit `room`, within their document."""
        fitting = np.searchsorted(self._starts, self._starts[first] + room, "right") - 1
        document_end = np.searchsorted(self._documents, self._documents[first], "right")
        return int(max(first + 1, min(fitting, document_end)))

    def _passage(self, first: int, stop: int) -> np.ndarray:
        return self._ids[self._starts[first] : self._starts[stop]]

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __getitem__(self, index: int) -> dict[str, Any]:
        rng = np.random.default_rng([self.seed, self.epoch, index % len(self)])
        first, stop = self._rows[index]
        segments, order = self._segments(first, stop, rng)
        tokens = self.format.tokens
        inputs = tokens.row(*segments)
        ids = inputs["input_ids"]
        maskable = np.flatnonzero(~np.isin(ids, tokens.special_ids))
        positions = np.sort(rng.permutation(maskable)[: masked_count(len(maskable))])
        labels = ids[positions]
        # As in the BERT paper: 80% become [MASK], 10% a random token, and 10% stay.
        draw = rng.random(len(positions))
        others = np.where(draw < 0.9, rng.choice(tokens.ordinary_ids, len(positions)), labels)
        ids[positions] = np.where(draw < 0.8, tokens.mask_id or 0, others)
        return {"inputs": inputs, "positions": positions, "labels": labels, "order": order}

    def _segments(
        self, first: int, stop: int, rng: np.random.Generator
    ) -> tuple[list[np.ndarray], int]:
        others = len(self._documents) - (stop - first)
        if not self.next_sentence or stop - first < 2 or not others:
            return [self._passage(first, stop)], IGNORED
        cut = int(rng.integers(first + 1, stop))
        opening, sequel = self._passage(first, cut), self._passage(cut, stop)
        if rng.random() < 0.5:
            return [opening, sequel], IS_NEXT
        for _ in range(_TRIES_FOR_ANOTHER_DOCUMENT):
            other = int(rng.integers(others))
            other += (stop - first) * (other >= first)
            if self._documents[other] != self._documents[first]:
                break
        # Whole sentences, about as long as those they replace, so that the form gives nothing away.
        other_passage = self._passage(other, self._run_end(other, len(sequel)))
        return [opening, other_passage[: self._room - len(opening)]], IS_RANDOM

    def collate(self, rows: Sequence[Any]) -> dict[str, torch.Tensor]:
        batch = self.format.stack([row["inputs"] for row in rows])
        masks = masked_count(batch["input_ids"].shape[1])
        batch["masked_positions"] = padded([row["positions"] for row in rows], masks, 0)
        batch["labels"] = padded([row["labels"] for row in rows], masks, IGNORED)
        if self.next_sentence:
            batch["next_sentence_label"] = torch.tensor([row["order"] for row in rows])
        return batch
