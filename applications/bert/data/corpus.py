"""Reads plain text for pretraining, as documents made of sentences."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ipukeras.applications.common import splits
from ipukeras.applications.common.files import LINE_END, find_split, read_text, visible_files

SUFFIXES = (".txt", ".text", ".md", ".raw", ".tokens", "")
_PASSAGE_SENTENCES = 32
_SENTENCE_END = re.compile(r"(?<=\w\w[.!?])\s+(?![a-z])|(?<=[\u3002\uff01\uff1f])")


@dataclass(frozen=True)
class Corpus:
    documents: Sequence[Sequence[str]]

    def __len__(self) -> int:
        """Counts the sentences."""
        return sum(map(len, self.documents))

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Corpus":
        """Splits texts into documents at empty lines, and into sentences at line ends and stops."""
        documents: list[list[str]] = []
        for text in texts:
            documents.append([])
            for line in LINE_END.split(text.replace("\xa0", " ")):
                if not line.strip():
                    documents.append([])
                documents[-1] += filter(None, map(str.strip, _SENTENCE_END.split(line)))
        return cls([document for document in documents if document])

    def split(
        self, fraction: float, seed: int = 0, *, record: splits.Record | None = None
    ) -> tuple["Corpus", "Corpus"]:
        """Holds out about `fraction` of the passages, by their text."""
        passages = [
            (number, passage)
            for number, document in enumerate(self.documents)
            for passage in _passages(document)
        ]
        if len(passages) == 1:
            passages = [(0, [sentence]) for sentence in self.documents[0]]
        keys = [splits.text_key(*passage) for _, passage in passages]
        chosen = splits.held_out(keys, fraction, seed=seed, record=record)
        if not any(chosen):
            raise ValueError("Nothing can be held out: the text has only one sentence or passage.")
        # Neighbouring passages of a document stay one document, if they are on the same side.
        sides: dict[bool, list[list[str]]] = {False: [], True: []}
        previous = None
        for (number, passage), is_held in zip(passages, chosen, strict=True):
            if (number, is_held) != previous:
                sides[is_held].append([])
            sides[is_held][-1] += passage
            previous = number, is_held
        return Corpus(sides[False]), Corpus(sides[True])


def _passages(document: Sequence[str]) -> Iterator[Sequence[str]]:
    """Cuts a document after sentences chosen by their hash, so an edit changes no other passage."""
    start = 0
    for stop, sentence in enumerate(document, 1):
        if stop == len(document) or splits.text_key(sentence) % _PASSAGE_SENTENCES == 0:
            yield document[start:stop]
            start = stop


def read_corpus(path: str | os.PathLike[str], *, encoding: str | None = None) -> Corpus:
    """Reads a text file, or those in and below a folder, apart from its `val` and `test`."""
    path = Path(path)
    files = [path]
    if path.is_dir():
        held_out = {find_split(path, split, SUFFIXES, is_corpus=True) for split in ("val", "test")}
        files = [
            file
            for file in visible_files(path, SUFFIXES, "**/*")
            if file.stat().st_size and held_out.isdisjoint([file, *file.parents])
        ]
        if not files:
            raise ValueError(f"{path} holds no .txt files, apart from any named val or test.")
    elif path.suffix.lower() in (".csv", ".tsv", ".json", ".jsonl"):
        raise ValueError(f"{path}: pretraining reads plain text; save the texts in a .txt file.")
    return Corpus.of([read_text(file, encoding) for file in files])
