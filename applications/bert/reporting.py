"""Each task's report: its table by class, its confusions and its worst mistakes."""

from argparse import Namespace
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ipukeras.applications.bert import answering, tagging
from ipukeras.applications.bert.data.batching import TokenRows
from ipukeras.applications.bert.model import Bert
from ipukeras.applications.common import flags, runs
from ipukeras.applications.common.report import MOST_MISTAKES, Report, scores_and_outputs


def score(
    model: Bert,
    args: Namespace,
    data: TokenRows,
    into: Report | None,
    batch_size: int,
    **options: Any,
) -> flags.Results:
    """`options` are for `compile`, which is called again where there is a report to write."""
    if into is None or model.task not in _REPORTS:
        return runs.evaluate(model, args, data, batch_size)
    order = np.argsort(data.lengths, kind="stable").tolist()
    ready = model._ready(data)
    scores, outputs = scores_and_outputs(
        model, args, ready, order, batch_size=batch_size, **options
    )
    _REPORTS[model.task](into, model, data, outputs)
    return scores


def _worst(into: Report, header: list[str], faults: Any, line: Any) -> None:
    faults = np.asarray(faults)
    rows = [row for row in np.argsort(-faults, kind="stable")[:MOST_MISTAKES] if faults[row] > 0]
    into.table("mistakes", [header, *map(line, rows)])


def _classification(into: Report, model: Bert, data: Any, logits: list[Tensor]) -> None:
    into.classification(data.texts.texts, data.labels, torch.stack(logits), model.class_names or [])


def _multi_label(into: Report, model: Bert, data: Any, logits: list[Tensor]) -> None:
    names, shares = model.class_names or [], torch.stack(logits).sigmoid().numpy()
    true, found = np.zeros(shares.shape, bool), shares > 0.5
    for row, labels in zip(true, data.labels, strict=True):
        row[labels] = True
    into.by_class(names, (true & found).sum(0), true.sum(0), found.sum(0))

    def line(row: int) -> list[Any]:
        marked = ([names[at] for at in np.flatnonzero(each[row])] for each in (true, found))
        return [data.texts.texts[row], *marked]

    _worst(
        into, ["input", "labels", "predicted"], (abs(shares - true) * (true != found)).sum(1), line
    )


def _regression(into: Report, model: Bert, data: Any, outputs: list[Tensor]) -> None:
    from matplotlib.figure import Figure

    true, found = np.array(data.labels), torch.cat(outputs).double().numpy()
    figure = Figure((4.5, 4.5), layout="constrained")
    axes: Any = figure.subplots()
    axes.plot(true, found, ".", alpha=0.5)
    axes.axline((true.mean(), true.mean()), slope=1, color="grey")
    axes.set(xlabel="label", ylabel="predicted")
    into.figure("predicted_against_labels", figure)
    header = ["input", "label", "predicted"]
    _worst(
        into, header, abs(true - found), lambda row: [data.texts.texts[row], true[row], found[row]]
    )


def _tags(into: Report, model: Bert, data: Any, logits: list[Tensor]) -> None:
    names, sentences = model.class_names or [], data.sentences
    predicted = tagging.tags_of(data, logits, names)
    number = {name: at for at, name in enumerate(names)}
    given, guessed = (
        [number[t] for tags in each for t in tags] for each in (sentences.tags, predicted)
    )
    into.confusion(given, guessed, names)
    true, found = (
        [set(tagging.entities(tags)) for tags in each] for each in (sentences.tags, predicted)
    )
    hits = [a & b for a, b in zip(true, found, strict=True)]
    counts = [Counter(kind for each in sets for kind, _, _ in each) for sets in (hits, true, found)]
    kinds = sorted(counts[1] + counts[2])
    into.by_class(kinds, *([each[kind] for kind in kinds] for each in counts))

    def line(row: int) -> list[Any]:
        words = sentences.words[row]
        alone = (true[row] - found[row], found[row] - true[row])
        shown = (
            [f"{' '.join(words[a:z])} ({kind})" for kind, a, z in sorted(each)] for each in alone
        )
        return [" ".join(words), *shown]

    _worst(
        into,
        ["input", "missed", "extra"],
        [len(a ^ b) for a, b in zip(true, found, strict=True)],
        line,
    )


def _answers(into: Report, model: Bert, data: Any, logits: list[Tensor]) -> None:
    given = model._answers(data, ((row, *both.numpy()) for row, both in enumerate(logits)))
    lines: list[list[Any]] = [
        [entry.question, [answer.text for answer in entry.answers], found["answer"]]
        for entry, found in zip(data.questions, given, strict=True)
    ]
    faults = [1 - answering.answer_scores(found, right)[1] for _, right, found in lines]
    _worst(into, ["question", "answers", "predicted"], faults, lines.__getitem__)


_REPORTS = {
    "classification": _classification,
    "multi-label": _multi_label,
    "regression": _regression,
    "token-classification": _tags,
    "question-answering": _answers,
}
