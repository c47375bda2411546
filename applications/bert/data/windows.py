"""Turns questions into rows, each of which is the question and one window of its context."""

import hashlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ipukeras.applications.bert.data.batching import RowFormat, TokenRows
from ipukeras.applications.bert.data.squad import Question, Questions

MAX_QUESTION_TOKENS = 64

# Scoring needs the questions' text, but a compiled or pipelined step takes only tensors. So a
# batch carries its data set's fingerprint, by which the metric finds the data set here.
_IN_USE: "weakref.WeakSet[QuestionRows]" = weakref.WeakSet()


class Window(NamedTuple):
    """Context tokens `first` to `stop` stand at `position` in the row. A label of 0 is [CLS]."""

    question: int
    first: int
    stop: int
    position: int
    start_label: int
    end_label: int


def window_bounds(length: int, room: int, overlap: int) -> Iterator[tuple[int, int]]:
    """Yields windows that cover all `length` tokens, whatever the overlap asked for."""
    # A long question can leave less room than the overlap; the window must still move on.
    step = room - overlap if overlap <= room * 3 // 4 else max(room // 4, 1)
    first = 0
    while first + room < length:
        yield first, first + room
        first += step
    yield first, length


class QuestionRows(TokenRows):
    """Batches are `(inputs, target)`, or `inputs` alone where answers are not known."""

    def __init__(self, questions: Questions, format: RowFormat, overlap: int) -> None:
        if not len(questions):
            raise ValueError("There are no questions.")
        self.format = format
        self.questions = list(questions.questions)
        self.no_answer = questions.no_answer
        self.labelled = all(question.answers is not None for question in self.questions)
        tokens, specials = format.tokens, format.tokens.special_count(pair=True)
        longest = min(MAX_QUESTION_TOKENS, (format.max_length - specials) // 2)
        self._asked = [
            ids[:longest] for ids in tokens.first_ids([q.question for q in self.questions], longest)
        ]
        contexts = list(dict.fromkeys(question.context for question in self.questions))
        self._contexts = {
            context: (np.array(found.ids, np.int32), np.array(found.offsets).reshape(-1, 2))
            for context, found in zip(contexts, tokens.encode(contexts), strict=True)
        }
        self.windows: list[Window] = []
        for index in range(len(self.questions)):
            room = format.max_length - specials - len(self._asked[index])
            self.windows += self._windows_of(index, room, overlap)
        self.lengths = np.array(
            [specials + len(self._asked[w.question]) + w.stop - w.first for w in self.windows]
        )
        self.fingerprint = self._fingerprint()
        _IN_USE.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _IN_USE.add(self)

    def _fingerprint(self) -> int:
        digest = hashlib.blake2b(bytes([self.no_answer]), digest_size=7)
        digest.update(np.array(self.windows).tobytes())
        for context, (_, offsets) in self._contexts.items():
            digest.update(ascii(context).encode() + offsets.tobytes())
        numbers = {context: number for number, context in enumerate(self._contexts)}
        digest.update(ascii([(numbers[q.context], q.answers) for q in self.questions]).encode())
        return int.from_bytes(digest.digest())

    @staticmethod
    def with_fingerprint(fingerprint: int) -> "QuestionRows":
        for rows in _IN_USE:
            if rows.fingerprint == fingerprint:
                return rows
        raise ValueError("The data set that made this batch is gone; keep it while evaluating.")

    def _windows_of(self, index: int, room: int, overlap: int) -> Iterator[Window]:
        ids, offsets = self._contexts[self.questions[index].context]
        span = _answer_tokens(self.questions[index], offsets)
        position = self.format.tokens.second_start(len(self._asked[index]))
        bounds = list(window_bounds(len(ids), room, overlap))
        if span and not any(first <= span[0] and span[1] < stop for first, stop in bounds):
            # Else it would be taught as no answer. The window with most of it teaches that part.
            span = (span[0], max(stop for first, stop in bounds if first <= span[0]) - 1)
        for first, stop in bounds:
            start = end = 0
            if span and first <= span[0] and span[1] < stop:
                start, end = span[0] - first + position, span[1] - first + position
            yield Window(index, first, stop, position, start, end)

    def characters(self, row: int, start: int, end: int) -> tuple[int, int]:
        """Returns where in the context the row's tokens `start` to `end`, inclusive, stand."""
        window = self.windows[row]
        context = self.questions[window.question].context
        offsets, shift = self._contexts[context][1], window.first - window.position
        first, stop = int(offsets[start + shift, 0]), int(offsets[end + shift, 1])
        # SentencePiece counts the space before a word as part of its first token.
        return stop - len(context[first:stop].lstrip()), stop

    def __getitem__(self, index: int) -> tuple[dict[str, np.ndarray], int]:
        window = self.windows[index]
        context = self._contexts[self.questions[window.question].context][0]
        segments = self._asked[window.question], context[window.first : window.stop]
        return self.format.tokens.row(*segments), int(index)

    def collate(self, rows: Sequence[Any]) -> Any:
        unpadded, indices = zip(*rows, strict=True)
        inputs = self.format.stack(unpadded)
        if not self.labelled:
            return inputs
        return inputs, {
            "start": torch.tensor([self.windows[index].start_label for index in indices]),
            "end": torch.tensor([self.windows[index].end_label for index in indices]),
            "padding": inputs["attention_mask"] == 0,
            "row": torch.tensor(indices),
            "data": torch.full((len(indices),), self.fingerprint),
        }


def _answer_tokens(question: Question, offsets: np.ndarray) -> tuple[int, int] | None:
    """Finds the first and last token of the first answer."""
    if not question.answers:
        return None
    text, start = question.answers[0]
    if start < 0 or not question.context.startswith(text, start):
        raise ValueError(
            f"Question {question.id or question.question!r}: the answer {text!r} does not stand at "
            f"character {start} of its context."
        )
    inside = np.flatnonzero((offsets[:, 1] > start) & (offsets[:, 0] < start + len(text)))
    return (int(inside[0]), int(inside[-1])) if len(inside) else None
