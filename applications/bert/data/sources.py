"""A task's examples, from a file, a folder of splits or a list."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ipukeras.applications.bert.data import corpus, squad, texts
from ipukeras.applications.bert.data.corpus import Corpus
from ipukeras.applications.bert.data.files import find_split, visible_files
from ipukeras.applications.bert.data.squad import Question, Questions
from ipukeras.applications.bert.data.texts import Texts
from ipukeras.compiler_core import listed

Examples = Texts | Questions | Corpus

_READERS: dict[str, tuple[type, Any, Sequence[str]]] = {
    "classification": (Texts, texts.read_texts, texts.SUFFIXES),
    "question-answering": (Questions, squad.read_squad, squad.SUFFIXES),
    "pretraining": (Corpus, corpus.read_corpus, corpus.SUFFIXES),
}


def split_path(folder: Path, task: str, split: str) -> Path | None:
    """The split's file in `folder`; for pretraining, a subfolder will do."""
    return find_split(folder, split, _READERS[task][2], is_corpus=task == "pretraining")


def locate(path: str | os.PathLike[str], task: str, split: str | None) -> Path:
    """What to read. Without a split, a folder stands for its training data."""
    path = Path(path).expanduser()
    if not path.is_dir():
        if split is not None and path.exists():
            raise ValueError(
                f"split={split!r} chooses among a folder's files, but {path} is a file."
            )
        return path
    if found := split_path(path, task, split or "train"):
        return found
    files = visible_files(path, _READERS[task][2])
    if split is None and (task == "pretraining" or len(files) == 1):
        return path if task == "pretraining" else files[0]
    raise FileNotFoundError(
        f"{path} has no file for the split {split or 'train'!r}"
        + (f"; it has {listed(file.name for file in files)}" if files else "")
        + ". Name the file itself."
    )


def read(
    path: str | os.PathLike[str],
    task: str = "classification",
    split: str | None = None,
    **options: Any,
) -> Any:
    """A file's examples, not yet tokenized; they have `split(fraction)`, and texts have `classes`.

    The options are `encoding`; for questions and tables, `labelled`; and for tables,
    `text_columns`, `label_column` and `header`.
    """
    if task not in _READERS:
        raise ValueError(f"task={task!r} is unknown; choose {', '.join(_READERS)}.")
    return _READERS[task][1](locate(path, task, split), **options)


def as_examples(source: Any, task: str, labels: Sequence[Any] | None = None) -> Examples:
    if labels is not None and (task != "classification" or isinstance(source, Texts)):
        raise ValueError("labels= goes only with a list of texts to classify.")
    if isinstance(source, _READERS[task][0]):
        return source  # type: ignore[return-value]
    if isinstance(source, Examples):
        raise TypeError(f"These examples are for another task; read them with task={task!r}.")
    if isinstance(source, str):
        raise TypeError(f"Expected a list, but got the string {listed([source])}.")
    if task == "classification":
        return Texts(source, labels)
    if task == "pretraining":
        return Corpus.of(source)
    return Questions([_question(item) for item in source])


def require_tokenized(given: Any, argument: str = "x") -> None:
    first = given.values if hasattr(given, "iloc") else given
    if isinstance(first, np.ndarray):
        first = first.flat[0] if first.size else None
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if isinstance(first, str | os.PathLike | Examples | Question):
        raise TypeError(
            f"{argument} is text or a path, but the model takes tokens. Pass "
            "model.load_data(...), or for new text use model.classify, answer or fill_masks."
        )


def _question(item: Any) -> Question:
    if isinstance(item, Question):
        return item
    if not isinstance(item, tuple | list) or [type(part) for part in item] != [str, str]:
        raise TypeError(
            f"Expected a (question, context) pair of strings, not {listed([str(item)])}."
        )
    return Question(item[0].strip(), item[1])
