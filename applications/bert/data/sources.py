"""Reads a task's examples, from a file, a folder of splits or a list."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ipukeras.applications.bert.data import corpus, squad, tagged, text_tables
from ipukeras.applications.bert.data.corpus import Corpus
from ipukeras.applications.bert.data.squad import Question, Questions
from ipukeras.applications.bert.data.tagged import Sentences
from ipukeras.applications.bert.data.texts import Texts
from ipukeras.applications.bert.recipes import TABLE_TASKS
from ipukeras.applications.common.files import find_split, visible_files
from ipukeras.applications.common.tables import splits_inside
from ipukeras.compiler_core import listed

Examples = Texts | Sentences | Questions | Corpus

_READERS: dict[str, tuple[type, Any, Sequence[str]]] = {
    **dict.fromkeys(TABLE_TASKS, (Texts, text_tables.read_texts, text_tables.SUFFIXES)),
    "token-classification": (Sentences, tagged.read_sentences, tagged.SUFFIXES),
    "question-answering": (Questions, squad.read_squad, squad.SUFFIXES),
    "pretraining": (Corpus, corpus.read_corpus, corpus.SUFFIXES),
}


def split_path(folder: Path, task: str, split: str) -> Path | None:
    """Finds the split's file in `folder`; for pretraining, a subfolder will do."""
    return find_split(folder, split, _READERS[task][2], is_corpus=task == "pretraining")


def locate(path: str | os.PathLike[str], task: str, split: str | None) -> Path:
    """Finds the path to read. Without a split, a folder stands for its training data."""
    path = Path(path).expanduser()
    if not path.is_dir():
        if split is not None and path.exists() and not splits_inside(path):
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
    """Reads a file's examples. They have `split(fraction)`, and texts and tags have `classes`.

    Args:
        path: A file, or a folder with a file for each split.
        task: As for `Bert`.
        split: Which of a folder's files to read; by default the training one.
        options: `encoding`; for all but plain text, `labelled`; for tags, `label_column`; and for
            tables, `text_columns`, `label_column`, `header` and `skip_unusable`.

    Example:
        training, held_out = Bert.read("train.csv").split(0.1)
    """
    if task not in _READERS:
        raise ValueError(f"task={task!r} is unknown; choose {', '.join(_READERS)}.")
    if task in TABLE_TASKS:
        options["task"] = task
    if task in (*TABLE_TASKS, "token-classification"):
        options["split"] = split
    return _READERS[task][1](locate(path, task, split), **options)


def read_for_any_task(path: Path, split: str | None, **options: Any) -> Texts | None:
    """Reads a table for the task that its labels set. Returns None if it holds tagged words."""
    holds_conll = path.is_dir() and visible_files(path, tagged.CONLL_SUFFIXES)
    file = locate(path, "token-classification" if holds_conll else "classification", split)
    if not options.get("text_columns") and tagged.holds_tags(file, options.get("encoding"), split):
        return None
    return text_tables.read_texts(file, task=None, split=split, **options)


def as_examples(source: Any, task: str, labels: Sequence[Any] | None = None) -> Examples:
    if labels is not None and (
        task in ("pretraining", "question-answering") or isinstance(source, Examples)
    ):
        raise ValueError("labels= goes only with a list of texts to classify.")
    if isinstance(source, _READERS[task][0]) and getattr(source, "task", task) == task:
        return source  # type: ignore[return-value]
    if isinstance(source, Examples):
        raise TypeError(f"These examples are for another task; read them with task={task!r}.")
    if isinstance(source, str):
        raise TypeError(f"Expected a list, but got the string {listed([source])}.")
    if task in TABLE_TASKS:
        return Texts(source, labels, task=task)
    if task == "token-classification":
        return Sentences(source, labels)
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
