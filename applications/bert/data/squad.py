"""Reads SQuAD 1.1 and 2.0 files, and checks their answers' offsets."""

import functools
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ipukeras.applications.common import splits
from ipukeras.applications.common.files import (
    by_normalised_name,
    json_values,
    normalised_name,
    read_text,
    whole_characters,
)
from ipukeras.compiler_core import listed

SUFFIXES = (".json", ".jsonl", ".ndjson")
_NEARBY_CHARACTERS = 2
_MOST_PLACES_TRIED = 1000


class Answer(NamedTuple):
    text: str
    start: int


@dataclass(frozen=True)
class Question:
    """`answers` is empty where the context has no answer, and None where it is not known."""

    question: str
    context: str
    answers: tuple[Answer, ...] | None = None
    id: str = ""
    title: str = ""


@dataclass(frozen=True)
class Questions:
    """`no_answer` says that the file calls itself SQuAD 2.0. It never follows from the answers."""

    questions: Sequence[Question]
    no_answer: bool = False

    def __len__(self) -> int:
        return len(self.questions)

    def split(
        self, fraction: float, seed: int = 0, *, record: splits.Record | None = None
    ) -> tuple["Questions", "Questions"]:
        """Holds out about `fraction` of the paragraphs, by their text, with all their questions."""
        key_of = functools.cache(splits.text_key)  # many questions share a context
        keys = [key_of(question.context) for question in self.questions]
        chosen = splits.held_out(keys, fraction, seed=seed, record=record)
        return self.divided({row for row, is_held in enumerate(chosen) if is_held})

    def divided(self, held: set[int]) -> tuple["Questions", "Questions"]:
        if len(held) in (0, len(self)):
            raise ValueError("No questions can be held out: they are all about one paragraph.")
        kept = [question for row, question in enumerate(self.questions) if row not in held]
        held_out = [self.questions[row] for row in sorted(held)]
        return Questions(kept, self.no_answer), Questions(held_out, self.no_answer)


def read_squad(
    path: str | os.PathLike[str], *, encoding: str | None = None, labelled: bool = True
) -> Questions:
    """Reads SQuAD's nested JSON, or JSON Lines with one question and its context a line.

    A wrong offset is corrected, with a warning, where the answer's place is beyond doubt.
    With `labelled=False` the answers are not read.
    """
    path = Path(path)
    questions: list[Question] = []
    moved: list[str] = []
    no_answer = False
    whole = functools.cache(whole_characters)  # many questions share a context
    for line, value in json_values(path, read_text(path, encoding)):
        if isinstance(value, dict):
            no_answer |= str(by_normalised_name(value).get("version", "")).lstrip("vV")[:1] == "2"
        for where, record in _records(value, f"{path}, line {line}", str(path)):
            name = str(len(questions) + 1 if record.get("id") is None else record["id"])
            where = f"{path}, question {name!r}" if "id" in record else where
            context = whole(_field(record, "context", str, where))
            answers = None
            if labelled:
                given = _answers(record, where)
                answers = tuple(_located(answer, context, where) for answer in given)
                if any(not context.startswith(text, start) for text, start in given):
                    moved.append(name)
            text = whole_characters(_field(record, "question", str, where)).strip()
            if not text or not context or context.isspace():
                raise ValueError(f"{where}: the {'context' if text else 'question'} is empty.")
            questions.append(Question(text, context, answers, name, str(record.get("title", ""))))
    if not questions:
        raise ValueError(f"{path} holds no questions.")
    if moved:
        warnings.warn(
            f"{path}: answer_start is wrong in {len(moved)} question(s), and was moved to where "
            f"the answer stands: {listed(moved, 20)}.",
            stacklevel=2,
        )
    if repeated := [name for name, n in Counter(q.id for q in questions).items() if n > 1]:
        warnings.warn(f"{path}: several questions share the id {listed(repeated)}.", stacklevel=2)
    return Questions(questions, no_answer)


def _records(value: Any, where: str, file: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields one flat record for each question, with its context and title."""
    if isinstance(value, dict) and "data" in by_normalised_name(value):
        value = _field(by_normalised_name(value), "data", list, file)
    if isinstance(value, list):
        entries = [(f"{file}, data[{index}]", entry) for index, entry in enumerate(value)]
    else:
        entries = [(where, value)]
    for where, entry in entries:
        entry = _object(entry, where)
        if "question" in entry:
            yield where, entry
            continue
        paragraphs = [entry] if "qas" in entry else _field(entry, "paragraphs", list, where)
        for number, paragraph in enumerate(paragraphs):
            inside = f"{where}.paragraphs[{number}]"
            paragraph = _object(paragraph, inside)
            shared = {
                "title": entry.get("title") or where,
                "context": _field(paragraph, "context", str, inside),
            }
            for index, question in enumerate(_field(paragraph, "qas", list, inside)):
                yield f"{inside}.qas[{index}]", _object(question, f"{inside}.qas[{index}]") | shared


def _object(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{where}: expected a JSON object in SQuAD's layout, not {_kind(value)}.")
    return by_normalised_name(value)


def _kind(value: Any) -> str:
    kinds = {str: "a string", list: "a list", dict: "an object", type(None): "null"}
    return kinds.get(type(value), f"the value {value}")


def _field(record: dict[str, Any], name: str, kind: type, where: str) -> Any:
    if normalised_name(name) not in record:
        raise ValueError(f"{where}: {name!r} is missing; SQuAD's layout needs it.")
    value = record[normalised_name(name)]
    if not isinstance(value, kind):
        raise ValueError(f"{where}: {name!r} must be {_kind(kind())}, not {_kind(value)}.")
    return value


def _answers(record: dict[str, Any], where: str) -> list[Answer]:
    if str(record.get("isimpossible")).strip().lower() in ("true", "1", "yes"):
        return []
    if isinstance(record.get("answers"), dict):
        columns = by_normalised_name(record["answers"])
        texts, starts = (
            value if isinstance(value, list) else [value]
            for value in (columns.get("text"), columns.get("answerstart"))
        )
        if len(texts) != len(starts):
            raise ValueError(f"{where}: has {len(texts)} answer texts but {len(starts)} starts.")
        pairs = list(zip(texts, starts, strict=True))
    else:
        entries = [_object(entry, where) for entry in _field(record, "answers", list, where)]
        pairs = [(entry.get("text"), entry.get("answerstart")) for entry in entries]
    if not pairs and record.get("isimpossible") is not None:
        raise ValueError(f"{where}: has no answers, yet is_impossible is false.")
    answers = []
    for text, start in pairs:
        if type(text) not in (str, int, float) or not str(text).strip():
            raise ValueError(f"{where}: an answer has no text; remove it.")
        number = re.fullmatch(r"\s*(-?\d{1,18})(\.0*)?\s*", str(start))
        if not number:
            raise ValueError(f"{where}: answer_start must be a whole number, not {start!r}.")
        start = int(number[1])
        answers.append(Answer(whole_characters(str(text)), start if start >= 0 else 2**62))
    return answers


def _located(answer: Answer, context: str, where: str) -> Answer:
    """Finds the answer as the context has it, without outer spaces."""
    text = answer.text.strip()
    start = answer.start + answer.text.index(text)
    if context.startswith(text, start):
        return Answer(text, start)
    pattern = r"\s+".join(map(re.escape, text.split()))
    matches = re.finditer(f"(?=({pattern}))", context)
    found = [Answer(match[1], match.start()) for match in islice(matches, _MOST_PLACES_TRIED)]
    if not found:
        raise ValueError(
            f"{where}: the answer {listed([text])} is not in the context; correct or remove it."
        )
    for candidates in (
        found,
        [place for place in found if start in _miscounts(context[: place.start])],
        [place for place in found if abs(place.start - start) <= _NEARBY_CHARACTERS],
    ):
        if len(candidates) == 1 and len(found) < _MOST_PLACES_TRIED:
            return candidates[0]
    raise ValueError(
        f"{where}: answer_start does not point at the answer {listed([text])}, which stands at "
        f"{listed(place.start for place in found)}; set it to one of those."
    )


def _miscounts(before: str) -> tuple[int, ...]:
    """Measures `before` as other tools do: with other line ends, in UTF-16 units or in bytes."""
    unix = before.replace("\r\n", "\n")
    units = len(before.encode("utf-16-le")) // 2
    return len(before), len(unix), len(unix) + unix.count("\n"), units, len(before.encode())
