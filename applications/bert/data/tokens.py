"""Turns text into token ids, and those into a model's row, with any checkpoint's special tokens."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ipukeras.applications.common.files import whole_characters

Ids = Sequence[int] | np.ndarray
_TEXTS_AT_ONCE = 1024
_CHARACTERS_PER_TOKEN = 16
_LONGEST_WORD = 128  # in tokens; a word that is cut may be split otherwise


class Tokens:
    """Wraps a Transformers tokenizer, which it leaves as it was."""

    def __init__(self, tokenizer: Any, has_types: bool) -> None:
        self._backend = copy.deepcopy(tokenizer.backend_tokenizer)
        # Some checkpoints store a length here, which would cut contexts short without a word.
        self._backend.no_truncation()
        self._backend.no_padding()
        self.pad_id: int = tokenizer.pad_token_id
        self.unknown_id: int = (
            self.pad_id if tokenizer.unk_token_id is None else tokenizer.unk_token_id
        )
        self.mask_id: int | None = tokenizer.mask_token_id
        self.special_ids = np.array(sorted(tokenizer.all_special_ids))
        self.ordinary_ids = np.setdiff1d(np.arange(len(tokenizer)), self.special_ids)
        self.has_types = has_types and "token_type_ids" in tokenizer.model_input_names
        self._single = self._layout("a")
        self._pair = self._layout("a", "a")
        self.first_start = [entry[0] for entry in self._single].index(0)

    def _layout(self, *texts: str) -> list[tuple[int | None, int, int]]:
        """Describes a row as (segment or None, special token's id, type id) for each part."""
        row = self._backend.encode(*texts)
        layout: list[tuple[int | None, int, int]] = []
        for entry in zip(row.sequence_ids, row.ids, row.type_ids, strict=True):
            if entry[0] is None or not layout or layout[-1][0] != entry[0]:
                layout.append(entry)
        return layout

    def special_count(self, pair: bool) -> int:
        return len(self._pair) - 2 if pair else len(self._single) - 1

    def encode(self, texts: Sequence[str]) -> Iterator[Any]:
        """Yields each text's `ids` and character `offsets`, without special tokens."""
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            part = list(map(whole_characters, texts[start : start + _TEXTS_AT_ONCE]))
            yield from self._backend.encode_batch(part, add_special_tokens=False)

    def ids(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.array(encoding.ids, np.int32) for encoding in self.encode(texts)]

    def first_ids(self, texts: Sequence[str], count: int) -> list[np.ndarray]:
        """Returns over `count` ids of each text that has so many, without tokenizing all of it."""
        characters = _CHARACTERS_PER_TOKEN * (count + _LONGEST_WORD)
        found = self.ids([text[:characters] for text in texts])
        for row, text in enumerate(texts):
            length = characters
            while length < len(text) and len(found[row]) <= count + _LONGEST_WORD:
                length *= 2
                found[row] = self.ids([text[:length]])[0]
        return found

    def second_start(self, first_length: int) -> int:
        """Returns where the second segment of a pair begins in its row."""
        return [entry[0] for entry in self._pair].index(1) - 1 + first_length

    def row(self, *segments: Ids) -> dict[str, np.ndarray]:
        """Returns the model's inputs for one segment or a pair, unpadded."""
        layout = self._pair if len(segments) == 2 else self._single
        parts = [[token] if index is None else segments[index] for index, token, _ in layout]
        ids = np.concatenate(parts).astype(np.int64)
        row = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        if self.has_types:
            types = np.array([kind for _, _, kind in layout], np.int64)
            row["token_type_ids"] = np.repeat(types, [len(part) for part in parts])
        return row
