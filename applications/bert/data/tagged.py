"""Reads sentences with a tag for each word from CoNLL, JSON Lines and Parquet, and makes rows."""

import functools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from ipukeras.applications.bert.data.batching import IGNORED, RowFormat, TokenRows, padded
from ipukeras.applications.common import splits, tables
from ipukeras.applications.common.columns import Unlabelled
from ipukeras.applications.common.files import LINE_END, normalised_name, read_text
from ipukeras.applications.common.labels import check_spelling, class_finder, clean_name
from ipukeras.compiler_core import listed

CONLL_SUFFIXES = (".conll", ".iob", ".iob2", ".bio")
SUFFIXES = (*CONLL_SUFFIXES, ".txt", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")
_WORD_NAMES = ("tokens", "words")
_TAG_NAMES = ("nertags", "tags", "labels", "ner", "label")
_TAGGED_LINE = re.compile(r"\S+(\s+\S+)*\s+(O|[BIESLU]-\S+)")


@dataclass(frozen=True)
class Sentences:
    """Holds lists of words, with a tag for each unless `tags` is None."""

    words: Sequence[Sequence[str]]
    tags: Sequence[Sequence[str]] | None = None
    places: Sequence[str] | None = None
    records: Sequence[dict[str, Any]] | None = None

    def __post_init__(self) -> None:
        if not self.words:
            raise ValueError("There are no sentences.")
        words = [
            words_of(each) if isinstance(each, str) else list(map(str, each)) for each in self.words
        ]
        object.__setattr__(self, "words", words)
        if self.tags is not None:
            clean = functools.cache(clean_name)
            cleaned = [[clean(str(tag)) for tag in each] for each in self.tags]
            object.__setattr__(self, "tags", cleaned)
            for row, (given, tags) in enumerate(zip(words, self.tags, strict=True)):
                if len(given) != len(tags):
                    raise ValueError(
                        f"{self.place(row)}: has {len(given)} words but {len(tags)} tags."
                    )

    def __len__(self) -> int:
        return len(self.words)

    def place(self, row: int) -> str:
        return self.places[row] if self.places else f"labels[{row}]"

    def each_label(self) -> list[str]:
        return [tag for tags in self.tags or () for tag in tags]

    def check_spelling(self) -> None:
        places = (self.place(row) for row, tags in enumerate(self.tags or ()) for _ in tags)
        check_spelling(self.each_label(), places)

    @property
    def classes(self) -> list[str]:
        self.check_spelling()
        return sorted(set(self.each_label()))

    def split(
        self, fraction: float, seed: int = 0, *, record: splits.Record | None = None
    ) -> tuple["Sentences", "Sentences"]:
        """Holds out about `fraction`, by the words alone."""
        keys = [splits.text_key(*words) for words in self.words]
        held = splits.held_out(keys, fraction, seed=seed, record=record)
        if not any(held):
            raise ValueError("No rows can be held out: there is only one sentence.")
        return self._take([not is_held for is_held in held]), self._take(held)

    def _take(self, chosen: list[bool]) -> "Sentences":
        columns: Any = (self.words, self.tags, self.places)
        return Sentences(*(column and list(compress(column, chosen)) for column in columns))


def words_of(text: str) -> list[str]:
    """Splits a text into words. Punctuation stands apart, as it does in tagged corpora."""
    return re.findall(r"[^\s.,;:!?()\[\]\"]+(?:[.,:]\d+)*|\S", text)


def _lines(text: str) -> Iterator[tuple[int, list[str]]]:
    for number, line in enumerate(LINE_END.split(text), 1):
        line = tables.clean_cell(line)
        if not re.match(r"-DOCSTART-|# *\w+ *=", line):
            yield number, list(map(str.strip, line.split("\t"))) if "\t" in line else line.split()


def _is_conll(path: Path, text: str) -> bool:
    lines = [" ".join(cells) for _, cells in _lines(text[: 2**16].rpartition("\n")[0]) if cells]
    tagged = sum(bool(_TAGGED_LINE.fullmatch(line[-300:].lstrip())) for line in lines)
    has_gaps = bool(re.search(r"\n\s*\n", text[: 2**16].strip()))
    return path.suffix.lower() in CONLL_SUFFIXES or (has_gaps and tagged > 0.9 * len(lines))


def _lined_text(path: Path, encoding: str | None) -> str | None:
    """Returns the text of a file of lines, or None for a table of records."""
    if path.suffix.lower() == ".parquet":
        return None
    text = read_text(path, encoding)
    is_table = path.suffix.lower() not in CONLL_SUFFIXES and tables.is_json(path, text)
    return None if is_table else text


def _column(names: list[str], choices: Sequence[str]) -> int | None:
    plain = list(map(normalised_name, names))
    return next((plain.index(name) for name in choices if name in plain), None)


def holds_tags(path: Path, encoding: str | None, split: str | None) -> bool:
    if (text := _lined_text(path, encoding)) is not None:
        return _is_conll(path, text)
    rows, has_header = tables.read_rows(path, encoding, split)
    at = _column(rows[0].cells, _WORD_NAMES) if has_header and rows[1:] else None
    return at is not None and isinstance(tables.value_of(rows[1].cells[at]), list)


def read_sentences(
    path: str | os.PathLike[str],
    *,
    split: str | None = None,
    encoding: str | None = None,
    labelled: bool = True,
    label_column: str | None = None,
) -> Sentences:
    """Reads a file. A CoNLL line has the word first, and the tag last or in `label_column`."""
    path = Path(path)
    if (text := _lined_text(path, encoding)) is None:
        found = _from_table(
            path, tables.read_rows(path, encoding, split)[0], labelled, label_column
        )
    elif labelled or _is_conll(path, text):
        found = _from_conll(path, text, labelled, label_column)
    else:
        if not (lines := list(filter(None, map(tables.clean_cell, LINE_END.split(text))))):
            raise ValueError(f"{path} is empty.")
        found = Sentences(lines)
    found.check_spelling()
    return found


def _from_conll(path: Path, text: str, labelled: bool, column: str | None) -> Sentences:
    sentences: list[list[tuple[int, list[str]]]] = [[]]
    for number, cells in _lines(text):
        if cells:
            sentences[-1].append((number, cells))
        else:
            sentences.append([])
    sentences = list(filter(None, sentences))
    if not sentences:
        raise ValueError(f"{path} has no words; give one on each line.")
    words = [[cells[0] for _, cells in lines] for lines in sentences]
    if not labelled:
        return Sentences(words)
    width = len(sentences[0][0][1])
    if width < 2:
        raise Unlabelled(f"{path}, line {sentences[0][0][0]}: has a word, but no tag after it.")
    if column is not None and not (str(column).isdecimal() and 2 <= int(column) <= width):
        raise ValueError(f"{path} has no column {column!r}; give a number from 2 to {width}.")
    for number, cells in (line for lines in sentences for line in lines):
        if len(cells) != width or not all(cells):
            raise ValueError(f"{path}, line {number}: needs {width} values, as the first word has.")
    tags = [[cells[int(column or width) - 1] for _, cells in lines] for lines in sentences]
    return Sentences(words, tags, [tables.place(path, lines[0][0]) for lines in sentences])


def _from_table(
    path: Path, rows: list[tables.Row], labelled: bool, column: str | None
) -> Sentences:
    if not rows[1:] or rows[0].line:
        raise ValueError(f'{path} has no records such as {{"tokens": [...], "tags": [...]}}.')
    names, rows = rows[0].cells, rows[1:]

    def lists(choices: Sequence[str], lacking: type[ValueError]) -> list[Any]:
        if (at := _column(names, choices)) is None:
            raise lacking(f"{path} has no column {choices[0]!r}; its columns are {listed(names)}.")
        values = [tables.value_of(row.cells[at]) for row in rows]
        for row, value in zip(rows, values, strict=True):
            is_full_list = isinstance(value, list) and None not in value
            if not (is_full_list if labelled else isinstance(value, list | str)):
                raise ValueError(f"{tables.place(path, row.line)}: {names[at]!r} is no full list.")
            if not all(map(tables.is_plain, value)):
                raise ValueError(
                    f"{tables.place(path, row.line)}: {names[at]!r} holds lists, objects, or bytes "
                    "that are no text in UTF-8 (--encoding names another)."
                )
        return values

    places = [tables.place(path, row.line) for row in rows]
    if labelled:
        words = lists(_WORD_NAMES, ValueError)
        tags = lists([normalised_name(column)] if column else _TAG_NAMES, Unlabelled)
        return Sentences(words, tags, places)
    records = [dict(zip(names, map(tables.value_of, row.cells), strict=True)) for row in rows]
    return Sentences(lists((*_WORD_NAMES, "text"), ValueError), None, places, records)


class TaggedRows(TokenRows):
    """A word's tag is learned at its first token. A long sentence goes on in further rows."""

    def __init__(self, sentences: Sentences, classes: Sequence[str], format: RowFormat) -> None:
        self.format, self.sentences = format, sentences
        specials = format.tokens.special_count(False)
        room, find = format.max_length - specials, class_finder(classes)
        distinct = list({word for words in sentences.words for word in words})
        # With the space before it, a word is split as it would be inside a text.
        found = format.tokens.first_ids([f" {word}" for word in distinct], room)
        unknown = np.array([format.tokens.unknown_id])
        ids = {
            w: each[:room] if len(each) else unknown
            for w, each in zip(distinct, found, strict=True)
        }
        self.pieces: list[tuple[int, list[np.ndarray], list[Any]]] = []  # sentence, words and tags
        for row, words in enumerate(sentences.words):
            tags = sentences.tags[row] if sentences.tags else []
            if unknown_tags := [tag for tag in tags if find(tag) is None]:
                raise ValueError(
                    f"{sentences.place(row)}: the tag {unknown_tags[0]!r} is not among the model's "
                    f"({listed(classes)}). Correct it, or train with a tag of that name."
                )
            used = room
            for at, word in enumerate(words):
                if used + len(ids[word]) > room:
                    self.pieces.append((row, [], []))
                    used = 0
                used += len(ids[word])
                self.pieces[-1][1].append(ids[word])
                self.pieces[-1][2].append(find(tags[at]) if tags else IGNORED)
        self.lengths = np.array([sum(map(len, piece[1])) + specials for piece in self.pieces])

    def first_tokens(self, index: int) -> np.ndarray:
        lengths = [len(word) for word in self.pieces[index][1]]
        return self.format.tokens.first_start + np.cumsum([0, *lengths[:-1]])

    def __getitem__(self, index: int) -> Any:
        inputs = self.format.tokens.row(np.concatenate(self.pieces[index][1]))
        targets = np.full(self.lengths[index], IGNORED)
        targets[self.first_tokens(index)] = self.pieces[index][2]
        return inputs, targets

    def collate(self, rows: Sequence[Any]) -> Any:
        inputs, targets = zip(*rows, strict=True)
        batch = self.format.stack(inputs)
        return batch, padded(targets, batch["input_ids"].shape[1], IGNORED)
