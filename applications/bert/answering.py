"""Computes the loss of answer spans, decodes answers from logits, and scores them as SQuAD does."""

import math
import re
import string
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Metric

from ipukeras.applications.bert.data.windows import QuestionRows

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


class SpanLoss:
    """Averages the start's and the end's cross-entropy, over the tokens that are not padding.

    Leaving padding out makes a row's loss the same in every batch.
    """

    def loss_denominators(self, x: Any, y: Mapping[str, Tensor] | None) -> dict[str, Tensor]:
        if y is None:
            raise ValueError(
                "Training and scoring need every question's answers. Load a SQuAD file, or use "
                "model.answer for questions without them."
            )
        return {"loss": torch.ones_like(y["start"]).sum()}

    def __call__(self, output: Mapping[str, Tensor], y: Mapping[str, Tensor]) -> dict[str, Tensor]:
        def term(side: str) -> Tensor:
            logits = output[f"{side}_logits"]
            logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
            logits = logits.masked_fill(y["padding"], -math.inf)
            return F.cross_entropy(logits, y[side], reduction="sum")

        return {"loss": (term("start") + term("end")) / 2}


class Candidate(NamedTuple):
    """Holds a window's best span, with the summed logits of it and of [CLS]."""

    row: int
    start: int
    end: int
    score: float
    null_score: float


def best_span(
    data: QuestionRows, row: int, starts: np.ndarray, ends: np.ndarray, max_answer_length: int
) -> Candidate:
    """Finds the best of all the window's spans that lie in the context and are short enough."""
    window = data.windows[row]
    null_score = float(starts[0]) + float(ends[0])
    inside = slice(window.position, window.position + window.stop - window.first)
    length = min(max_answer_length, window.stop - window.first)
    if not length:
        return Candidate(row, 0, 0, -math.inf, null_score)
    ends = np.concatenate([ends[inside], np.full(length - 1, -np.inf)])
    scores = starts[inside, None] + np.lib.stride_tricks.sliding_window_view(ends, length)
    first, more = divmod(int(scores.argmax()), length)
    start = window.position + first
    return Candidate(row, start, start + more, float(scores[first, more]), null_score)


def choose_answers(
    data: QuestionRows, candidates: Iterable[Candidate], config: Mapping[str, Any]
) -> dict[int, dict[str, Any]]:
    """Chooses each question's best span over its windows. With a threshold, it may be empty.

    The evidence for no answer is the lowest of the windows', since most windows rightly hold none.
    """
    null_threshold = config["null_threshold"]  # None means that every question gets an answer
    if null_threshold is None and (config["no_answer"] or data.no_answer):
        null_threshold = 0.0
    best: dict[int, Candidate] = {}
    null: dict[int, float] = {}
    for candidate in sorted(candidates):
        index = data.windows[candidate.row].question
        if index not in best or candidate.score > best[index].score:
            best[index] = candidate
        null[index] = min(null.get(index, math.inf), candidate.null_score)
    answers = {}
    for index, span in best.items():
        margin = span.score - null[index]
        declined = null_threshold is not None and -margin > null_threshold
        start = end = None
        if not declined and span.score > -math.inf:
            start, end = data.characters(span.row, span.start, span.end)
        text = "" if start is None else data.questions[index].context[start:end]
        answers[index] = {"answer": text, "start": start, "end": end, "score": margin}
    return answers


def answer_scores(predicted: str, answers: Sequence[str]) -> tuple[float, float]:
    """Returns exact match and F1 against the closest answer, as SQuAD 2.0 defines them."""
    words = _words(predicted)
    references = [found for found in map(_words, answers) if found] or [[]]
    return float(words in references), max(_f1(words, reference) for reference in references)


def _words(text: str) -> list[str]:
    # Chinese and Japanese have no spaces, so each of their characters counts as a word.
    text = re.sub("[\u3000-\u303f\uff01\uff08\uff09\uff0c\uff1a\uff1b\uff1f]", " ", text)
    text = re.sub("[\u3040-\u30ff\u3400-\u9fff]", r" \g<0> ", text)
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def _f1(words: list[str], reference: list[str]) -> float:
    if not words or not reference:
        return float(words == reference)
    shared = (Counter(words) & Counter(reference)).total()
    return 2 * shared / (len(words) + len(reference))


class SquadScores(Metric):
    """Computes `exact_match` and `f1` over questions, as fractions."""

    higher_is_better = True
    validation_only = True
    candidates: list[Tensor]
    fingerprints: list[Tensor]

    def __init__(self, config: Mapping[str, Any]) -> None:
        """`config` is the model's own, so that the scores follow any later change to it."""
        super().__init__()
        self.config = config
        self.add_state("candidates", default=[], dist_reduce_fx=None)
        self.add_state("fingerprints", default=[], dist_reduce_fx=None)

    def update(self, output: Mapping[str, Tensor], target: Mapping[str, Tensor]) -> None:
        starts, ends = (
            output[key].cpu().double().numpy() for key in ("start_logits", "end_logits")
        )
        fingerprints, longest = target["data"].tolist(), self.config["max_answer_length"]
        data = {number: QuestionRows.with_fingerprint(number) for number in set(fingerprints)}
        found = [
            best_span(data[fingerprints[i]], row, starts[i], ends[i], longest)
            for i, row in enumerate(target["row"].tolist())
        ]
        self.candidates.append(target["row"].new_tensor(found, dtype=torch.float64))
        self.fingerprints.append(target["data"])

    def compute(self) -> dict[str, Tensor]:
        candidates, fingerprints = torch.cat(self.candidates), torch.cat(self.fingerprints)
        scored = []
        for fingerprint in fingerprints.unique().tolist():
            data = QuestionRows.with_fingerprint(fingerprint)
            spans = [
                Candidate(int(row), int(start), int(end), *scores)
                for row, start, end, *scores in candidates[fingerprints == fingerprint].tolist()
            ]
            for index, chosen in choose_answers(data, spans, self.config).items():
                answers = [answer.text for answer in data.questions[index].answers or ()]
                scored.append((*answer_scores(chosen["answer"], answers), bool(answers)))
        exact, f1, answerable = torch.tensor(scored, dtype=torch.float64).T
        results = {"exact_match": exact.mean(), "f1": f1.mean()}
        if 0 < answerable.sum() < len(answerable):
            results["answerable_exact_match"] = exact[answerable == 1].mean()
            results["answerable_f1"] = f1[answerable == 1].mean()
            results["unanswerable_exact_match"] = exact[answerable == 0].mean()
        return results
