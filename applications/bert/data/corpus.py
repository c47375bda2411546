"""Plain text for pretraining, as documents made of sentences."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ipukeras.applications.bert.data.files import LINE_END, find_split, read_text, visible_files
from ipukeras.applications.bert.data.texts import held_count

SUFFIXES = (".txt", ".text", ".md", ".raw", ".tokens", "")
_SENTENCE_END = re.compile(r"(?<=\w\w[.!?])\s+(?![a-z])|(?<=[\u3002\uff01\uff1f])")


@dataclass(frozen=True)
class Corpus:
    documents: Sequence[Sequence[str]]

    def __len__(self) -> int:
        """The number of sentences."""
        return sum(map(len, self.documents))

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Corpus":
        """Empty lines end documents; line ends and full stops end sentences."""
        documents: list[list[str]] = []
        for text in texts:
            documents.append([])
            for line in LINE_END.split(text.replace("\xa0", " ")):
                if not line.strip():
                    documents.append([])
                documents[-1] += filter(None, map(str.strip, _SENTENCE_END.split(line)))
        return cls([document for document in documents if document])

    def split(self, fraction: float, seed: int = 0) -> tuple["Corpus", "Corpus"]:
        """Holds out `fraction` of the sentences: random documents, and the end of one more."""
        wanted = min(held_count(fraction, len(self)), len(self) - 1)
        if not wanted:
            raise ValueError("Nothing can be held out: the text has only one sentence.")
        kept, held = list(self.documents), []
        for index in np.random.default_rng(seed).permutation(len(kept)).tolist():
            if not wanted:
                break
            held.append(kept[index][-wanted:])
            kept[index] = kept[index][:-wanted]
            wanted -= len(held[-1])
        return Corpus([document for document in kept if document]), Corpus(held)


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
