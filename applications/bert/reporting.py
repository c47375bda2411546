"""Writes each task's report: its table by class, its confusions and its worst mistakes."""

from argparse import Namespace
from collections import Counter
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from ipukeras.applications.bert import answering, tagging
from ipukeras.applications.bert.data.batching import TokenRows
from ipukeras.applications.bert.model import Bert
from ipukeras.applications.common import flags, runs
from ipukeras.applications.common.report import Report, scores_and_outputs


def score(
    model: Bert, args: Namespace, data: TokenRows, into: Report | None, batch_size: int
) -> flags.Results:
    """Evaluates, and writes any report. For that, the model is compiled again."""
    if into is None or model.task not in _REPORTS:
        return runs.evaluate(model, args, data, batch_size)
    order = np.argsort(data.lengths, kind="stable").tolist()
    scores, outputs = scores_and_outputs(model, args, model._prepared(data), order, batch_size)
    if outputs:
        _REPORTS[model.task](into, model, data, outputs)
    return scores


def _classification(into: Report, model: Bert, data: Any, logits: list[Tensor]) -> None:
    into.classification(data.texts.texts, data.labels, torch.stack(logits), model.class_names or [])


def _multi_label(into: Report, model: Bert, data: Any, logits: list[Tensor]) -> None:
    names, probabilities = model.class_names or [], torch.stack(logits).sigmoid().numpy()
    true, found = np.zeros(probabilities.shape, bool), probabilities > 0.5
    for row, labels in zip(true, data.labels, strict=True):
        row[labels] = True
    into.by_class(names, (true & found).sum(0), true.sum(0), found.sum(0))

    def line(row: int) -> list[Any]:
        marked = ([names[at] for at in np.flatnonzero(each[row])] for each in (true, found))
        return [data.texts.texts[row], *marked]

    errors = (abs(probabilities - true) * (true != found)).sum(1)
    into.mistakes(["input", "labels", "predicted"], errors, line)


def _regression(into: Report, model: Bert, data: Any, outputs: list[Tensor]) -> None:
    true, found = np.array(data.labels), torch.cat(outputs).double().numpy()
    figure = Figure((4.5, 4.5), layout="constrained")
    axes: Any = figure.subplots()
    axes.plot(true, found, ".", alpha=0.5)
    axes.axline((true.mean(), true.mean()), slope=1, color="grey")
    axes.set(xlabel="label", ylabel="predicted")
    into.figure("predicted_against_labels", figure)
    lines = list(zip(data.texts.texts, true, found, strict=True))
    into.mistakes(["input", "label", "predicted"], abs(true - found), lines.__getitem__)


def _tags(into: Report, model: Bert, data: Any, logits: list[Tensor]) -> None:
    names, sentences = model.class_names or [], data.sentences
    predicted = tagging.tags_of(data, logits, names)
    number = {name: at for at, name in enumerate(names)}
    given = [number[tag] for tags in sentences.tags for tag in tags]
    into.confusion(given, [number[tag] for tags in predicted for tag in tags], names)
    true = [set(tagging.entities(tags)) for tags in sentences.tags]
    found = [set(tagging.entities(tags)) for tags in predicted]
    hits = [a & b for a, b in zip(true, found, strict=True)]
    counts = [Counter(kind for each in sets for kind, _, _ in each) for sets in (hits, true, found)]
    kinds = sorted(counts[1] + counts[2])
    into.by_class(kinds, *([each[kind] for kind in kinds] for each in counts))

    def line(row: int) -> list[Any]:
        words = sentences.words[row]

        def quoted(entities: set[tuple[str, int, int]]) -> list[str]:
            return [f"{' '.join(words[a:z])} ({kind})" for kind, a, z in sorted(entities)]

        return [" ".join(words), quoted(true[row] - found[row]), quoted(found[row] - true[row])]

    errors = [len(a ^ b) for a, b in zip(true, found, strict=True)]
    into.mistakes(["input", "missed", "extra"], errors, line)


def _answers(into: Report, model: Bert, data: Any, logits: list[Tensor]) -> None:
    given = model._answers(data, (both.numpy() for both in logits))
    lines: list[list[Any]] = [
        [entry.question, [answer.text for answer in entry.answers], found["answer"]]
        for entry, found in zip(data.questions, given, strict=True)
    ]
    faults = [1 - answering.answer_scores(found, right)[1] for _, right, found in lines]
    into.mistakes(["question", "answers", "predicted"], faults, lines.__getitem__)


_REPORTS = {
    "classification": _classification,
    "multi-label": _multi_label,
    "regression": _regression,
    "token-classification": _tags,
    "question-answering": _answers,
}
